import math

from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.protocol.training import OptimizerState, Progress, TrainingState
from ddpkernel.recovery import stop_at_step
from ddpkernel.recovery.differences import find_differences

progress = st.builds(
    Progress, st.integers(0, 9), st.booleans(), st.booleans(), st.floats(0, 9), halted=st.booleans()
)
optimizers = st.builds(
    OptimizerState,
    st.just("opt"),
    st.just("SGD"),
    st.integers(3, 4),
    torn=st.booleans(),
    sharded=st.booleans(),
    sample=st.sampled_from("ab"),
    variables=st.just(("model", "opt")),
)


@given(progress, st.integers(0, 9))
def test_no_rank_is_halted_inside_a_step_or_short_of_the_limit(one, limit):
    if stop_at_step.may_be_halted(one, limit):
        assert not one.in_step and (one.halted or one.begun >= limit)


def test_a_rank_that_never_trains_is_not_waited_for():
    trains = Progress(50, per_iteration=1, idle=0.0)
    behind = Progress(49, per_iteration=1, idle=math.inf)
    assert stop_at_step.in_lockstep({0: trains, 1: behind, 2: Progress()}) == {0, 1}


@given(st.lists(optimizers, min_size=2, max_size=4), st.sets(st.integers(0, 3)))
def test_a_copy_is_advised_only_of_replicas_and_from_the_furthest_whole_rank(parts, culprits):
    states = {rank: TrainingState(optimizers=(part,)) for rank, part in enumerate(parts)}
    differences = find_differences(states, culprits, (), True)
    uneven = any(part.torn for part in parts) or len({part.steps for part in parts}) > 1
    assert uneven == bool(differences.names or differences.obstacle)
    if differences.names:
        source = parts[differences.source]
        assert not source.torn and source.steps == max(p.steps for p in parts if not p.torn)
        assert len({p.sample for p in parts}) == 1 and not any(p.sharded for p in parts)


def test_an_earlier_trials_optimizer_that_only_one_rank_still_holds_is_not_reported():
    current, earlier = (OptimizerState(name, "SGD", 7, stepped=True) for name in ("opt", ""))
    held = {0: (earlier, current), 1: (current,)}
    states = {rank: TrainingState(optimizers=own) for rank, own in held.items()}
    assert find_differences(states, (1,), (), True).even == [{0: current, 1: current}]
