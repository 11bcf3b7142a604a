import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.ranksets import format_ranks, name_ranks, parse_ranks


@pytest.mark.parametrize(
    ("spec", "ranks"),
    [
        ("0", (0,)),
        ("0,2", (0, 2)),
        (" 2 , 0, ", (0, 2)),
        ("1-3", (1, 2, 3)),
        ("1 - 2", (1, 2)),
        ("-1", (3,)),
        ("1--1", (1, 2, 3)),
        ("::2", (0, 2)),
        ("1:4", (1, 2, 3)),
        (":-1", (0, 1, 2)),
        ("[0, 1]", (0, 1)),
        ("ALL", (0, 1, 2, 3)),
    ],
)
def test_forms(spec, ranks):
    assert parse_ranks(spec, 4) == ranks


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("", "No ranks"),
        ("[]", "No ranks"),
        ("4", "no rank 4: this kernel has ranks 0-3"),
        ("-5", "no rank -5"),
        ("0-999999999", "no rank 999999999"),
        ("0:9", "no rank 9"),
        ("3-1", "Write 1-3"),
        ("2:2", "selects no rank"),
        ("::0", "zero"),
        ("0,,1", "not a set of ranks"),
        ("0 1", "not a set of ranks"),
        ("1.5", "not a set of ranks"),
        ("9" * 5000, "not a set of ranks"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause(spec, cause):
    with pytest.raises(UsageError, match=cause):
        parse_ranks(spec, 4)


@given(st.sets(st.integers(0, 63), min_size=1))
def test_a_label_can_be_typed_back(ranks):
    assert parse_ranks(format_ranks(ranks), 64) == tuple(sorted(ranks))


def test_names():
    assert name_ranks([10]) == "rank 10"
    assert name_ranks([3, 0, 1]) == "ranks 0-1,3"
