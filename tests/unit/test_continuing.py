"""Choosing the ranks' places, and marking code, without processes."""

import ast
import contextlib
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.protocol.continuing import PlaceSummary
from ddpkernel.rank.loops.calls import Callees
from ddpkernel.rank.loops.marking import MARKS_NAME, marked
from ddpkernel.rank.loops.marks import MARKS as marks
from ddpkernel.recovery.continuing import choose


@given(
    st.lists(
        st.lists(st.integers(0, 4), min_size=1, max_size=5).map(sorted), min_size=1, max_size=4
    )
)
def test_the_chosen_places_are_the_latest_with_equally_many_collectives_behind_them(counts):
    places = {
        rank: [PlaceSummary(at, 3, 10 + count, count) for at, count in enumerate(own)]
        for rank, own in enumerate(counts)
    }
    chosen, shared = choose(places, dict.fromkeys(places, 0)), set.intersection(*map(set, counts))
    assert chosen == (
        {r: max(at for at, n in enumerate(own) if n == max(shared)) for r, own in enumerate(counts)}
        if shared
        else None
    )


def test_ranks_at_different_steps_fit_only_if_they_have_issued_the_same():
    behind, ahead = PlaceSummary(0, 3, 10, 0, "top 3"), PlaceSummary(1, 4, 12, 0, "top 4")
    assert choose({0: [behind], 1: [ahead]}, {0: 0, 1: 0}) is None
    assert choose({0: [behind], 1: [ahead]}, {0: 0, 1: 2}) == {0: 0, 1: 1}


def test_lines_are_left_out_only_as_a_last_resort():
    exact, skipping = PlaceSummary(0, 3, 10, 0), PlaceSummary(1, 3, 10, 0, "top 3", is_exact=False)
    assert choose({0: [exact, skipping], 1: [exact, skipping]}, {0: 0, 1: 0}) == {0: 0, 1: 0}
    assert choose({0: [skipping], 1: [PlaceSummary(2, 3, 11, 1, "top 3")]}, {0: 0, 1: 0}) == {
        0: 1,
        1: 2,
    }


def with_marks(text):
    tree, callees = ast.parse(text), Callees()
    callees.learn(tree)
    return marked(tree, callees)


@pytest.mark.parametrize(
    "text",
    [
        "for i in range(9): total = abs(i)",
        "def f(x): return x\nfor i in range(9): f(i)",
        "def apply(f, items):\n for x in items: f(x)",
        "import math\nwhile math.sqrt(2): rows.append(1)",
        "@numba.njit\ndef f(env):\n for i in range(9): env.step()",
        "class Net:\n def forward(self, x):\n  for cell in self.cells: x = cell.step(x)",
    ],
)
def test_code_that_cannot_train_gets_no_mark(text):
    assert MARKS_NAME not in ast.unparse(with_marks(text))


def indented(block):
    return "".join(f" {line}\n" for line in block.splitlines())


SIMPLE = [
    "opt.step()",
    "work(n)",
    "n += 1",
    "if n % 3: break",
    "if n % 2: continue",
    "1 // (n % 5)",
]
HEADS = [
    "for x in enumerate(range(3)):\n{}",
    "for x in range(2):\n{}else:\n work(x)\n",
    "while work(n) < 40:\n{}",
    "if n % 2:\n{}else:\n opt.step()\n",
    "try:\n{}except ZeroDivisionError:\n work(-1)\nfinally:\n work(-2)\n",
]
BLOCKS = st.recursive(
    st.sampled_from(SIMPLE).map(lambda line: line + "\n"),
    lambda inner: st.builds(
        lambda head, body: head.format(indented("".join(body))),
        st.sampled_from(HEADS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=10,
)


@given(BLOCKS)
def test_marked_code_does_what_it_did_and_fails_at_the_same_line(block):
    def run(tree, stand_in):
        log = []
        namespace = {"work": lambda n: log.append(n) or len(log), MARKS_NAME: stand_in}
        namespace["opt"] = type("Optimizer", (), {"step": lambda _: log.append("step")})()
        with contextlib.suppress(ZeroDivisionError):
            try:
                exec(compile(tree, "cell", "exec"), namespace)
            except ZeroDivisionError as error:
                log.append(error.__traceback__.tb_next.tb_lineno)
                raise
        return log, sorted(namespace)

    text = f"n = 1\nfor epoch in range(3):\n{indented(block)}"
    expected = run(ast.parse(text), None)
    assert run(with_marks(text), marks) == expected
    assert run(with_marks(text), pickle.loads(pickle.dumps(marks))) == expected


def test_a_traceback_adds_nothing_to_later_copies_and_saves_of_syntax(monkeypatch):
    tree = ast.parse("for x in data:\n    opt.step(not x + 1 < 2 or y)")
    size = len(pickle.dumps(marked(tree, Callees())))
    for node in ast.walk(ast.parse("a = not b + 1 < 2 or c")):  # as IPython 8's tracebacks do
        for child in ast.iter_child_nodes(node):
            monkeypatch.setattr(child, "parent", node, raising=False)
    assert len(pickle.dumps(marked(tree, Callees()))) == size
