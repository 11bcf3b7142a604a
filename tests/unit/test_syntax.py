import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.front.syntax import Code, Command, normalise, parse_cell
from ddpkernel.protocol.errors import UsageError


@pytest.mark.parametrize(
    "text",
    [
        "%%rank 1,2\nx",
        "\n\n  %%rank   1, 2  # the middle, isn't it\nx",
        "# a comment first\n%%rank [1, 2]\nx",
        "\ufeff%%rank\u00a01\u20132\r\nx",
        "%%rank\t1-2 --keep-going\n%%time\nx",
        "%ddp start -n 4\n%%rank 1:3\nx",
    ],
)
def test_a_header_as_people_type_it(text):
    cell = parse_cell(normalise(text))
    assert cell.selected(4) == (1, 2)
    assert cell.steps[-1].stop == len(cell.lines) == text.count("\n") + 1


def test_commands_share_a_cell_with_code():
    cell = parse_cell("%ddp start -n 4 # four\nx = 1\n\n %ddp\n%ddp warnings\ny")
    assert cell.steps == [
        Command("start", ["-n", "4"]),
        Code(1, 3),
        Command("status", []),
        Command("warnings", []),
        Code(5, 6),
    ]


@pytest.mark.parametrize(
    "text",
    [
        's = """\n%ddp restart\n%%rank 9\n"""',
        "x = (5\n%rank)",
        "x = 5 \\\n%rank",
        "%%writefile a.txt\n%ddp restart\n%rank 0 x",
        "%%rank?",
        "%ranking 0",
    ],
)
def test_text_that_only_looks_like_ours(text):
    cell = parse_cell(text)
    assert (cell.steps, cell.source(0, 2)) == (
        [Code(0, text.count("\n") + 1, "writefile" in text)],
        text,
    )


def test_a_shell_command_opens_no_string_or_bracket():
    assert parse_cell("!echo it's (\nx = !echo '''\n%ddp").steps[-1] == Command("status", [])


def test_rank_lines_keep_their_place():
    cell = parse_cell(
        "for i in x:\n    %rank 0, 2 f(i,\n      'a\u2013b')\n%rank [1] !ls (\n%rank -1 y"
    )
    assert cell.source(2, 4) == "for i in x:\n    f(i,\n      'a\u2013b')\npass\npass"
    assert cell.source(1, 4) == "for i in x:\n    pass\n\n!ls (\npass"
    assert cell.source(3, 4).endswith("pass\ny")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("%%rank\nx", "No ranks"),
        ("%%rank 0 --keepgoing\nx", "Did you mean --keep-going"),
        ("x\n%%rank 0", "line 2 must come once"),
        ("%%time\n%%rank 0\nx", "line 2 must come once"),
        ("if x:\n    %ddp restart", "inside a block"),
        ("%%time\n%ddp", "inside %%time"),
        ("%rank 0", "then a statement"),
        ("%rank", "No ranks"),
        ("%rank print(1)", "not a set of ranks"),
        ("%rank 0 if x:\n    y", "not a block"),
        ("%rank 0 if x:  # why\n    y", "not a block"),
        ("%%rank 0\n%rank 1 y", "would run nowhere"),
        ("x\n%rank 7 y", "no rank 7"),
        ("%ddp start 'x", "can't be read"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_cell(text).selected(4)


PIECES = [
    "%rank ",
    "%%rank ",
    "%ddp ",
    "0",
    " ",
    "\n",
    "(",
    ")",
    "'",
    '"""',
    "\\",
    "#",
    "x",
    ":",
    "!",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_refused_or_keeps_its_lines(text):
    with contextlib.suppress(UsageError):
        assert parse_cell(text).source(1, 2).count("\n") == text.count("\n")


def test_a_hash_inside_a_word_starts_no_comment():
    [command] = parse_cell("%ddp start --env A=x#3 'B= #' -n 4# it's four").steps
    assert command.words == ["--env", "A=x#3", "B= #", "-n", "4"]


@pytest.mark.parametrize("code", ["x = 1  # then:", "x = 'a: # b'", "!echo done:"])
def test_a_colon_that_opens_no_block(code):
    assert parse_cell(f"{code}\n  %ddp").steps[-1] == Command("status", [])
