import pytest

from ddpkernel.protocol.incidents import Rift
from ddpkernel.protocol.requests import Replica, Survey, home_group
from ddpkernel.protocol.snapshots import Group, Snapshot
from ddpkernel.recovery.plan import diverged_models, plan_repair
from ddpkernel.recovery.state_machine import TABLE, Action, Cue, Phase, deadline

HOME = Group(home_group(3), (0, 1, 2), "gloo")


def test_every_rung_but_running_has_a_deadline_when_nobody_watches():
    for phase, steps in TABLE.items():
        timed = deadline(phase, keep_going=False, attended=False) is not None
        assert timed == (Cue.DEADLINE in steps) == (bool(steps) and phase is not Phase.RUNNING)


def test_deadlines_alone_lead_to_an_end():
    for start in set(Phase) - {Phase.RUNNING}:
        phase = start
        for _ in Phase:
            phase = TABLE[phase][Cue.DEADLINE].phase if TABLE[phase] else phase
        assert phase in (Phase.DONE, Phase.BROKEN)


def test_a_rank_is_killed_only_after_it_has_been_named():
    killers = {p for p, steps in TABLE.items() for s in steps.values() if s.action is Action.KILL}
    assert killers == {Phase.STUBBORN}
    assert deadline(Phase.STUBBORN, keep_going=False, attended=True) is None


def test_only_a_clean_return_skips_the_repair():
    ends = {
        (p, cue) for p, steps in TABLE.items() for cue, s in steps.items() if s.phase is Phase.DONE
    }
    assert ends == {
        (Phase.RUNNING, Cue.CLEAN),
        (Phase.MENDING, Cue.MENDED),
        (Phase.OVERDUE, Cue.MENDED),
    }


def surveys(*groups_by_rank):
    return {rank: Survey(Snapshot(groups=groups)) for rank, groups in enumerate(groups_by_rank)}


def test_only_what_broke_is_rebuilt():
    pair, cut = Group("p", (0, 1), "gloo"), Group("p", (0, 1), "gloo", cut=True)
    assert plan_repair(surveys((HOME, pair), (HOME, pair), (HOME,)), []).rebuild == ()
    assert plan_repair(surveys((HOME, cut), (HOME, pair), (HOME,)), []).rebuild == ("p",)


def test_nccl_groups_are_rebuilt_together():
    home, side = Group(HOME.key, HOME.members, "nccl"), Group("side", HOME.members, "gloo")
    pair = Group("p", (0, 1), "nccl", cut=True)
    plan = plan_repair(surveys((home, side, pair), (home, side, pair), (home, side)), [])
    assert plan.rebuild == (HOME.key, "p")


@pytest.mark.parametrize(("backend", "rebuilt"), [("gloo", ()), ("nccl", ("near",))])
def test_groups_across_a_rift_stay_cut(backend, rebuilt):
    members = {HOME.key: HOME.members, "near": (0, 1), "far": (1, 2)}
    home, near, far = (Group(key, ranks, backend) for key, ranks in members.items())
    found = surveys((home, near), (home, near, far), (home, far))
    plan = plan_repair(found, [], rifts=[Rift(("a", "b"), ((0, 1), (2,)))])
    assert (plan.rebuild, plan.retire, plan.suspend) == (rebuilt, (), (HOME.key, "far"))


def test_a_subgroup_that_held_a_dead_rank_is_retired():
    safe, lost = Group("safe", (0, 1), "gloo"), Group("lost", (1, 2), "gloo")
    plan = plan_repair(surveys((HOME, safe), (HOME, safe, lost), ()), [2])
    assert (plan.rebuild, plan.retire, plan.lost) == ((HOME.key,), ("lost",), ((1, 2),))


def test_replicas():
    def survey(torn, checksum):
        replicas = (
            Replica("a", "model", HOME.key, "", torn, checksum),
            Replica("b", "other", HOME.key, "", False, 7),
        )
        return Survey(Snapshot(groups=(HOME,)), replicas)

    found = {0: survey(False, 1), 1: survey(True, 2), 2: survey(False, 1)}
    assert plan_repair(found, []).reset_replicas == ("a",)
    assert diverged_models(found) == {"model": ((0, 2), (1,))}
