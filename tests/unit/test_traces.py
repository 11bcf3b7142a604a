import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.analysis.profile_report import find_stragglers, profile_bundle
from ddpkernel.protocol.insights import Profile, Traffic
from ddpkernel.protocol.traces import summarise

spans = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 10)), max_size=6)


def events(name, category, found, **args):
    return [
        {"ph": "X", "name": name, "cat": category, "ts": s * 1e6, "dur": d * 1e6, "args": args}
        for s, d in found
    ]


@given(spans, spans, st.booleans())
def test_waiting_is_communication_that_no_work_hides(traffic, work, on_gpu):
    kinds = (
        [("ncclDevKernel", "kernel"), ("gemm", "kernel")]
        if on_gpu
        else [("gloo:barrier", "user_annotation"), ("aten::mm", "cpu_op")]
    )
    profile = summarise(events(*kinds[0], traffic) + events(*kinds[1], work), 0, 30)
    busy, hidden = (
        {t for start, length in found for t in range(start, start + length)}
        for found in (traffic, work)
    )
    assert profile.waiting == pytest.approx(len(busy - hidden))


def test_nccl_traffic():
    args = {"Collective name": "allreduce", "In msg nelems": 10, "dtype": "BFloat16"}
    assert summarise(
        events("ncclDevKernel", "kernel", [(0, 1), (2, 1)], **args), 0, 3
    ).collectives == {"allreduce": Traffic(2, 2.0, 40)}


def test_sixty_four_ranks_stay_narrow():
    profiles = {
        rank: Profile(0, 1, (0.05 if rank in (7, 40) else 0.6,) * 240, {}) for rank in range(64)
    }
    assert find_stragglers(profiles) == (7, 40)
    assert max(map(len, profile_bundle(profiles, "")["text/plain"].splitlines()[1:])) <= 90
