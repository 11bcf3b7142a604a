import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.protocol.incidents import Partition
from ddpkernel.protocol.repair import default_group_key
from ddpkernel.protocol.snapshots import Channel, GroupStatus, Settled, Snapshot, chain
from ddpkernel.protocol.training import ModelState, TrainingState
from ddpkernel.recovery.models import diverged_models, models_to_reset
from ddpkernel.recovery.plan import plan_repair
from ddpkernel.recovery.state_machine import TABLE, Action, Event, Phase, deadline

DEFAULT = GroupStatus(default_group_key(3), (0, 1, 2), "gloo")


def test_every_rung_but_running_has_a_deadline_when_nobody_watches():
    for phase, steps in TABLE.items():
        timed = deadline(phase, keep_going=False, attended=False) is not None
        assert timed == (Event.DEADLINE in steps) == (bool(steps) and phase is not Phase.RUNNING)


def test_deadlines_alone_lead_to_an_end():
    for start in set(Phase) - {Phase.RUNNING}:
        phase = start
        for _ in Phase:
            phase = TABLE[phase][Event.DEADLINE].phase if TABLE[phase] else phase
        assert phase in (Phase.DONE, Phase.BROKEN)


def test_a_rank_is_killed_only_after_it_has_been_named():
    killers = {p for p, steps in TABLE.items() for s in steps.values() if s.action is Action.KILL}
    assert killers == {Phase.UNRESPONSIVE}
    assert deadline(Phase.UNRESPONSIVE, keep_going=False, attended=True) is None


def test_only_a_clean_return_skips_the_repair():
    ends = {
        (p, event)
        for p, steps in TABLE.items()
        for event, s in steps.items()
        if s.phase is Phase.DONE
    }
    assert ends == {
        (Phase.RUNNING, Event.CLEAN),
        (Phase.REPAIRING, Event.REPAIRED),
        (Phase.OVERDUE, Event.REPAIRED),
    }


def snapshots(*groups_by_rank):
    return {rank: Snapshot(groups=groups) for rank, groups in enumerate(groups_by_rank)}


def test_only_what_broke_is_rebuilt():
    pair, aborted = GroupStatus("p", (0, 1), "gloo"), GroupStatus("p", (0, 1), "gloo", aborted=True)
    assert plan_repair(snapshots((DEFAULT, pair), (DEFAULT, pair), (DEFAULT,)), []).rebuild == ()
    assert plan_repair(snapshots((DEFAULT, aborted), (DEFAULT, pair), (DEFAULT,)), []).rebuild == (
        "p",
    )


def test_nccl_groups_are_rebuilt_together():
    default, side = (
        GroupStatus(DEFAULT.key, DEFAULT.members, "nccl"),
        GroupStatus("side", DEFAULT.members, "gloo"),
    )
    pair = GroupStatus("p", (0, 1), "nccl", aborted=True)
    plan = plan_repair(snapshots((default, side, pair), (default, side, pair), (default, side)), [])
    assert plan.rebuild == (DEFAULT.key, "p")


@pytest.mark.parametrize(("backend", "rebuilt"), [("gloo", ()), ("nccl", ("near",))])
def test_groups_across_a_partition_stay_disabled(backend, rebuilt):
    members = {DEFAULT.key: DEFAULT.members, "near": (0, 1), "far": (1, 2)}
    default, near, far = (GroupStatus(key, ranks, backend) for key, ranks in members.items())
    found = snapshots((default, near), (default, near, far), (default, far))
    plan = plan_repair(found, [], partitions=[Partition(("a", "b"), ((0, 1), (2,)))])
    assert (plan.rebuild, plan.discard, plan.disable) == (rebuilt, (), (DEFAULT.key, "far"))


def test_a_subgroup_that_held_a_dead_rank_is_discarded():
    safe, lost = GroupStatus("safe", (0, 1), "gloo"), GroupStatus("lost", (1, 2), "gloo")
    plan = plan_repair(snapshots((DEFAULT, safe), (DEFAULT, safe, lost), ()), [2])
    assert (plan.rebuild, plan.discard, plan.lost) == ((DEFAULT.key,), ("lost",), ((1, 2),))


def states(*models_by_rank):
    return {rank: TrainingState(models) for rank, models in enumerate(models_by_rank)}


def test_replicas():
    other = ModelState("b", "other", checksum=7)
    usual, odd = ModelState("a", "model", checksum=1), ModelState("a", "model", True, checksum=2)
    found = states((usual, other), (odd, other), (usual, other))
    assert models_to_reset(found) == ("a",)
    assert diverged_models(found) == {"model": ((0, 2), (1,))}


def test_a_suspect_model_is_reset_only_if_that_discards_no_step():
    suspect = ModelState("a", suspect=True)
    assert models_to_reset(states((suspect,), (ModelState("a"),))) == ("a",)
    assert models_to_reset(states((suspect,), (ModelState("a", mid_step=True),))) == ()


@given(st.lists(st.integers(0, 2**32), min_size=2, max_size=30), st.data())
def test_dropping_settled_messages_leaves_the_digests_of_a_fresh_channel(codes, data):
    def digests(codes):
        return list(itertools.accumulate(codes, chain, initial=0))[1:]

    count = data.draw(st.integers(1, len(codes) - 1))
    settled = Settled(Channel("g", (0, 1), 7), count, digests(codes)[count - 1])
    later = list(zip(itertools.count(1), digests(codes), codes))[count:]
    assert [settled.rebase(*op) for op in later] == list(enumerate(digests(codes[count:]), 1))
