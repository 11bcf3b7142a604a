import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.placement import Gpu, Inventory, RankSlot, parse_gpu_listing, place

FOUR = tuple(Gpu(f"GPU-{name}") for name in ("aa11", "ab22", "cc33", "dd44"))
SLICED = parse_gpu_listing(
    "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa11)\n"
    "  MIG 3g.20gb     Device  0: (UUID: MIG-one)\n"
    "  MIG 3g.20gb     Device  1: (UUID: MIG-two)\n"
    "GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb22)\n"
    "  MIG 7g.40gb     Device  0: (UUID: MIG-three)\n"
)


def placed(gpus=FOUR, visible=None, ranks=None, backend="auto"):
    return place(Inventory(gpus, visible, "cuda", "nccl"), ranks, backend, "fork")


@pytest.mark.parametrize(
    ("visible", "gpus"),
    [
        (None, 4),
        ("2,0", 2),
        (" 1, 3", 2),
        ("GPU-cc33,GPU-aa", 2),
        ("0,2,-1,1", 2),
        ("0,7,1", 1),
        ("", 0),
        ("-1", 0),
        ("0,0", 0),
        ("GPU-a", 0),
    ],
)
def test_the_default_is_a_rank_for_each_visible_gpu(visible, gpus):
    placement = placed(visible=visible)
    assert placement.backend == ("nccl" if gpus else "gloo")
    assert [s.device for s in placement.rank_slots] == (
        [f"cuda:{i}" for i in range(gpus)] or ["cpu"] * 2
    )
    assert not placement.notice


def test_a_cpu_build_ignores_gpus():
    assert place(Inventory(FOUR), None, "auto", "fork").rank_slots == (RankSlot("cpu"),) * 2


def test_auto_shares_gpus_over_gloo_and_says_so():
    placement = placed(visible="0,1", ranks=3)
    assert placement.backend == "gloo"
    assert [slot.device for slot in placement.rank_slots] == ["cuda:0", "cuda:1", "cuda:0"]
    assert "3 rank(s) for 2 GPU(s)" in placement.notice


def test_nccl_is_refused_with_the_counts_and_the_ways_out():
    with pytest.raises(UsageError, match=r"5 rank\(s\) for 4 GPU\(s\).*-n 4.*--backend gloo"):
        placed(ranks=5, backend="nccl")


def test_slices_of_one_gpu_never_meet_on_nccl():
    assert placed(SLICED).backend == "gloo"
    assert [slot.visible for slot in placed(SLICED).rank_slots] == [
        "MIG-one",
        "MIG-two",
        "MIG-three",
    ]
    for apart in (placed(SLICED, ranks=2), placed(SLICED, backend="nccl")):
        assert apart.backend == "nccl"
        assert apart.rank_slots == (RankSlot("cuda:0", "MIG-one"), RankSlot("cuda:0", "MIG-three"))
    with pytest.raises(UsageError, match="MIG slices"):
        placed(SLICED, "MIG-one,MIG-two", ranks=2, backend="nccl")


@given(
    st.lists(
        st.sampled_from(["0", "1", "2", "MIG-one", "MIG-two", "MIG-three", "GPU-aa11", "x"]),
        max_size=4,
        unique=True,
    ),
    st.sampled_from([FOUR, SLICED, ()]),
    st.none() | st.integers(1, 6),
)
@example(["MIG-one", "MIG-two"], SLICED, 2)
@example(["0", "1"], FOUR, 3)
def test_nccl_never_gets_a_duplicate_gpu(names, gpus, ranks):
    placement = placed(gpus, ",".join(names), ranks)
    parents = {"MIG-one": "GPU-aa11", "MIG-two": "GPU-aa11", "MIG-three": "GPU-bb22"}
    used = [parents.get(slot.visible, slot.device) for slot in placement.rank_slots]
    assert ranks in (None, len(used))
    # NCCL exactly where each rank has a GPU to itself.
    assert (placement.backend == "nccl") == ("cpu" not in used and len(set(used)) == len(used))


def test_limits():
    with pytest.raises(UsageError, match="limit of 256"):
        place(Inventory(), 257, "auto", "fork")
    with pytest.raises(UsageError, match="At most 4 fit"):
        place(Inventory(free_bytes=1 << 30), 8, "auto", "spawn")


@pytest.mark.parametrize("backend", ["auto", "gloo"])
def test_gpus_that_torch_cannot_use_leave_the_ranks_on_the_cpu_with_the_reason(backend):
    inventory = Inventory(FOUR, None, "cuda", "nccl", unusable="the driver is too old")
    placement = place(inventory, None, backend, "fork")
    assert placement.rank_slots == (RankSlot("cpu"),) * 2
    assert "the driver is too old" in placement.notice


def test_another_accelerator_gets_its_own_backend_and_a_warning():
    placement = place(Inventory(FOUR, None, "xpu", "xccl"), 2, "auto", "fork")
    assert (placement.backend, placement.rank_slots) == (
        "xccl",
        (RankSlot("xpu:0"), RankSlot("xpu:1")),
    )
    assert "repair is not supported" in placement.notice
