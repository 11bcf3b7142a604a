"""The choice of statements to run again, against a toy interpreter of made-up notebooks."""

from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.front.saves.rebuilding import Rebuilding
from ddpkernel.protocol.journal import Entry, Facts, Statement
from ddpkernel.protocol.saves import Contents

NAMES = st.sampled_from("abcde")
# What each binds, what it reads, and whether it starts a program.
NOTEBOOKS = st.lists(
    st.tuples(NAMES, st.sets(NAMES, max_size=2), st.booleans()), min_size=1, max_size=12
)


def run(number, bound, reads, namespace):
    namespace[bound] = (number, *(namespace.get(name) for name in sorted(reads)))


def planned(notebook, with_effects):
    entries, saved = [], {}
    for number, (bound, reads, effect) in enumerate(notebook):
        harm = {"effect": "started a program", "guarded": False} if effect and with_effects else {}
        facts = Facts(tuple(sorted(reads & saved.keys())), (bound,), **harm)
        entries.append(Entry(number, "", 2, statements=(Statement((1, 0), "setup", facts=facts),)))
        run(number, bound, facts.reads, saved)
    target = (notebook[-1][0],)
    return Rebuilding(entries, Contents(rebuilt=target, late=target)).plan(), saved, target[0]


@given(NOTEBOOKS)
def test_the_chosen_statements_make_what_the_notebook_made(notebook):
    plan, saved, target = planned(notebook, with_effects=False)
    namespace = {}
    for number, step in plan.steps.items():
        namespace |= {name: saved[name] for name in step.saved if name != target}
        run(number, *step.statement.facts.binds, step.statement.facts.reads, namespace)
    assert not plan.barred and namespace[target] == saved[target]


@given(NOTEBOOKS)
def test_a_statement_with_an_effect_is_never_chosen(notebook):
    plan, _, target = planned(notebook, with_effects=True)
    assert not any(step.statement.facts.effect for step in plan.steps.values())
    assert (target in plan.barred) == (len(notebook) - 1 not in plan.steps)


def test_an_input_that_the_save_has_is_not_made_again():
    plan, *_ = planned([("a", set(), False), ("b", {"a"}, False), ("c", {"b"}, False)], False)
    assert [(number, step.saved) for number, step in plan.steps.items()] == [(2, ("b",))]
