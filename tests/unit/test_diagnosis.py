import json
import random
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from schedules import Simulation, Step, valid_programs

from ddpkernel.protocol.snapshots import (
    Call,
    Channel,
    ChannelSummary,
    GroupStatus,
    Op,
    Snapshot,
    Threads,
    balance_of,
)
from ddpkernel.protocol.verdicts import Activity, Deadlock, Mismatch, SizeMismatch
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.mismatch import first_mismatch

seeds = st.integers(0, 10**9)
WORLD = Channel("0", (0, 1))
RECORDED = json.loads((Path(__file__).parent / "recorded_snapshots.json").read_text())


def verdict_of(simulation):
    ranks = range(len(simulation.programs))
    snapshots = {rank: simulation.snapshot(rank) for rank in ranks}
    return diagnose(snapshots, {rank: simulation.activity(rank) for rank in ranks}).verdict


def run_out(programs, chance, streams=False):
    simulation = Simulation(programs, streams)
    while simulation.advance(chance):
        pass
    return simulation


@given(seeds, st.booleans())
def test_no_verdict_on_a_valid_schedule_however_stale_the_snapshots(seed, streams):
    chance = random.Random(seed)
    size = chance.randint(2, 5)
    simulation = Simulation(valid_programs(chance, size, 10), streams)
    snapshots = dict.fromkeys(range(size), Snapshot())
    activity = dict.fromkeys(range(size), Activity.RUNNING)
    while simulation.advance(chance):
        rank = chance.randrange(size)
        snapshots[rank], activity[rank] = simulation.snapshot(rank), simulation.activity(rank)
        assert diagnose(snapshots, activity).verdict is None
    assert len(simulation.left) == size
    assert verdict_of(simulation) is None


@given(seeds, st.booleans())
def test_a_dropped_operation_always_gets_a_verdict(seed, streams):
    chance = random.Random(seed)
    programs = valid_programs(chance, chance.randint(2, 5), 10)
    victim = chance.choice([program for program in programs if program])
    del victim[chance.randrange(len(victim))]
    assert verdict_of(run_out(programs, chance, streams)) is not None


@given(seeds, st.booleans())
def test_a_reordered_schedule_is_a_deadlock_exactly_when_it_sticks(seed, streams):
    chance = random.Random(seed)
    programs = valid_programs(chance, chance.randint(2, 4), 8)
    programs = [[step._replace(op="all_reduce") for step in program] for program in programs]
    chance.shuffle(programs[0])
    simulation = run_out(programs, chance, streams)
    sticks = any(simulation.started(rank)[1] for rank in range(len(programs)))
    verdict = verdict_of(simulation)
    assert (verdict is not None) == sticks
    assert verdict is None or len(verdict.cycle) >= 2


def test_a_mismatch_has_a_row_for_each_set():
    trio = Channel("0", (0, 1, 2))
    programs = [
        [Step(trio), Step(trio, op), Step(trio)] for op in ("reduce", "broadcast", "reduce")
    ]
    verdict = verdict_of(run_out(programs, random.Random(0)))
    assert verdict.seq == 2
    assert [(row.ranks, row.call.op) for row in verdict.rows] == [
        ((0, 2), "reduce"),
        ((1,), "broadcast"),
    ]


@given(seeds, st.integers(0, 3))
def test_an_all_to_all_is_a_mismatch_exactly_when_a_pair_disagrees(seed, errors):
    chance = random.Random(seed)
    members = tuple(chance.sample(range(9), chance.randint(2, 5)))
    channel, positions = Channel("0", members), range(len(members))
    sends = [[chance.randint(1, 3) for _ in members] for _ in members]
    receives = [[sends[source][to] for source in positions] for to in positions]
    pairs = chance.sample([(source, to) for source in positions for to in positions], errors)
    for source, to in pairs:
        receives[to][source] += chance.choice([-1, 1])
    calls = [Call("all_to_all", "", 1, (*sends[at],), (*receives[at],)) for at in positions]

    def mismatch(seq, shown):
        ops = (Op(seq, shown(c), digest=1, balance=balance_of(c, at)) for at, c in enumerate(calls))
        summaries = (ChannelSummary(channel, (op,)) for op in ops)
        return first_mismatch(channel, dict(zip(members, summaries, strict=True)))

    at_once, later = mismatch(1, lambda call: call), mismatch(9, lambda _: Call("barrier", "", 0))
    assert later == (Mismatch(channel, 8, ()) if errors else None)
    if errors:
        source, to = min(pairs)
        assert at_once.pair == SizeMismatch(
            members[source], members[to], sends[source][to], receives[to][source]
        )
    else:
        assert at_once is None


def test_a_mismatch_that_has_scrolled_away_is_still_found():
    programs = [[Step(WORLD, op), Step(WORLD)] for op in ("reduce", "broadcast")]
    simulation = run_out(programs, random.Random(0))
    tails = {
        r: Snapshot(summaries=(ChannelSummary(WORLD, simulation.snapshot(r).summaries[0].ops[1:]),))
        for r in (0, 1)
    }
    assert diagnose(tails, dict.fromkeys((0, 1), Activity.LEFT)).verdict == Mismatch(WORLD, 1, ())


def waiting(channel=WORLD, asleep=False, **flags):
    op = Op(1, Call("all_reduce", "", 1), done=False, **flags)
    groups = (GroupStatus("0", (0, 1, 2), "gloo"),)
    return Snapshot(summaries=(ChannelSummary(channel, (op,)),), groups=groups, asleep=asleep)


@pytest.mark.parametrize(
    ("snapshot", "threads", "stuck"),
    [
        (waiting(blocking=True), Threads.IDLE, True),
        (waiting(blocking=True), Threads.BUSY, True),
        (waiting(blocking=True), Threads.COMMUNICATING, False),
        (waiting(background=True), Threads.IDLE, True),
        (waiting(background=True), Threads.BUSY, False),
        (waiting(), Threads.IDLE, False),
        (waiting(asleep=True), Threads.IDLE, True),
        (waiting(awaited=True), Threads.IDLE, True),
    ],
)
def test_a_rank_that_has_left_is_gone_unless_its_threads_may_still_come(snapshot, threads, stuck):
    activity = {0: Activity.RUNNING, 1: Activity.LEFT}
    diagnosis = diagnose({0: snapshot, 1: Snapshot(threads=threads)}, activity)
    assert isinstance(diagnosis.verdict, Deadlock) == stuck
    assert diagnosis.waits or threads is Threads.IDLE  # a wait with no verdict gets the note


def test_a_blocked_stream_does_not_stop_the_host_from_using_gloo():
    snapshots = {
        0: waiting(blocking=True, on_stream=True),
        1: waiting(Channel("gloo", (0, 1)), blocking=True),
    }
    assert diagnose(snapshots, dict.fromkeys((0, 1), Activity.RUNNING)).verdict is None


def test_a_receive_from_anyone_waits_for_the_last_of_them():
    snapshots = {0: waiting(Channel("0", (0,), 0), blocking=True), 1: Snapshot(), 2: Snapshot()}
    activity = {0: Activity.RUNNING, 1: Activity.LEFT, 2: Activity.RUNNING}
    assert diagnose(snapshots, activity).verdict is None
    assert diagnose(snapshots, {**activity, 2: Activity.LEFT}).verdict.waits[0].missing == (1, 2)


@pytest.mark.parametrize(
    ("name", "kind", "ranks"),
    [
        ("ddp backward with a rank gone", Deadlock, [0, 1]),
        ("send cycle", Deadlock, [0, 1, 2]),
        ("different ops", Mismatch, [0, 1, 2]),
        ("slow rank", type(None), []),
    ],
)
def test_snapshots_recorded_from_real_ranks(name, kind, ranks):
    """Each is three gloo ranks' replies to GetSnapshot, taken while the named situation lasted."""
    snapshots = dict(enumerate(msgspec.convert(RECORDED[name]["snapshots"], list[Snapshot])))
    activity = dict(enumerate(Activity[state] for state in RECORDED[name]["activity"]))
    verdict = diagnose(snapshots, activity).verdict
    assert type(verdict) is kind
    named = [w.rank for w in getattr(verdict, "waits", ())]
    named += [rank for row in getattr(verdict, "rows", ()) for rank in row.ranks]
    assert sorted(named) == ranks
