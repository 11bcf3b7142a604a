"""The wait before a step, on boards in one process."""

import os
import random
import tempfile
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.protocol.hosts import BOARD_ROW_BYTES
from ddpkernel.protocol.snapshots import (
    LAST_OP_BYTES,
    STEP,
    Call,
    Channel,
    ChannelSummary,
    Meeting,
    Op,
    Snapshot,
)
from ddpkernel.protocol.verdicts import Activity
from ddpkernel.rank.collectives.arrivals import Arrivals
from ddpkernel.rank.collectives.board import Board
from ddpkernel.rank.collectives.matching import Matching
from ddpkernel.rank.collectives.op_log import OpLog, peers_key
from ddpkernel.rank.compat import cuda
from ddpkernel.recovery.diagnosis import diagnose

seeds = st.integers(0, 10**9)


def mapped(size, make):
    with tempfile.TemporaryFile() as file:
        os.ftruncate(file.fileno(), size)
        return make(file.fileno())


def boards(size):
    specs = [types.SimpleNamespace(rank=r, on_this_host=range(size)) for r in range(size)]
    made = mapped(size * BOARD_ROW_BYTES, lambda file: [Board(spec, file) for spec in specs])
    for board in made:
        board.begin_cell("cell")
    return made


def test_a_board_keeps_what_fits_and_forgets_it_with_the_cell():
    writer, reader = boards(2)
    for number in range(1, 5000):
        writer.post(f"key {number}", number)
    read = [reader.read(0, f"key {number}") for number in range(1, 5000)]
    assert read[:2000] == list(range(1, 2001)) and read[-1] == 0
    for board in (writer, reader):
        board.begin_cell("next")
    assert reader.read(0, "key 1") == 0


class Blocked(Exception):
    pass


def or_blocked(condition):
    if not condition():
        raise Blocked


def passing(programs):
    """The ranks that get through, with GPUs that never finish. An operation is (members, code)."""
    gates = []
    for board, program in zip(boards(len(programs)), programs, strict=True):
        log = mapped(LAST_OP_BYTES, OpLog)
        for members, code in program:
            channel = log.channel_log(Channel(str(members), members), on_nccl=True)
            entry = log.begin(channel, channel.origin(Call("all_reduce", "", code), None), False)
            entry.needed = True
            log.unmatched.append(entry)
        gates.append(Matching(board, log, or_blocked))
    passed = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "StreamMark", lambda: types.SimpleNamespace(is_completed=lambda: False))
        for rank in [*range(len(programs))] * (2 + sum(map(len, programs))):
            try:
                gates[rank].await_operations()
                passed.add(rank)
            except Blocked:
                pass
    return passed


def finishing(programs):
    """The ranks whose streams would run to their end."""
    left = [list(program) for program in programs]
    heads = lambda: (program[0] for program in left if program)  # noqa: E731
    while ready := [op for op in heads() if all(left[member][:1] == [op] for member in op[0])]:
        for member in ready[0][0]:
            left[member].pop(0)
    return {rank for rank, program in enumerate(left) if not program}


@given(seeds)
def test_a_rank_passes_only_if_its_operations_will_finish(seed):
    chance = random.Random(seed)
    groups = [tuple(sorted(chance.sample(range(4), chance.randint(2, 4)))) for _ in range(3)]
    order = [(chance.choice(groups), chance.randrange(2)) for _ in range(6)]
    programs = [[op for op in order if rank in op[0]] for rank in range(4)]
    victim = chance.choice([program for program in programs if program])
    at = chance.randrange(len(victim))
    members, code = victim.pop(at)
    for fault in chance.choice(
        [[], [(members, 1 - code)], [(members, code)], [(members, code)] * 2]
    ):
        victim.insert(chance.randint(0, len(victim)), fault)
    assert passing(programs) <= finishing(programs)


@given(seeds)
def test_ranks_of_a_mesh_that_run_one_program_never_wait_for_their_gpus(seed):
    chance = random.Random(seed)
    dimensions = [[(0, 1), (2, 3)], [(0, 2), (1, 3)], [(0, 1, 2, 3)]]
    order = [(chance.choice(dimensions), chance.randrange(3)) for _ in range(8)]
    programs = [
        [(members, code) for groups, code in order for members in groups if rank in members]
        for rank in range(4)
    ]
    assert passing(programs) == {0, 1, 2, 3}


def test_a_peer_is_waited_for_until_it_arrives_or_goes_beyond():
    peers = (0, 1, 2, 3)
    ranks = [Arrivals(board, rank) for rank, board in enumerate(boards(4))]
    for one in ranks:
        one.note_collective(peers_key(peers))
    waiting = ranks[0].arrive(peers)
    assert ranks[0].missing(waiting) == (1, 2, 3)
    ranks[1].arrive(peers)
    ranks[2].note_collective(peers_key(peers))
    assert ranks[0].missing(waiting) == (3,)
    ranks[3].finish_cell()
    assert ranks[0].missing(waiting) == ()


def test_a_peer_that_was_given_up_on_is_waited_for_again_once_it_has_stepped():
    first, slow = (Arrivals(board, rank) for rank, board in enumerate(boards(2)))
    first.excuse(first.arrive((0, 1)))
    assert first.missing(first.arrive((0, 1))) == ()
    slow.arrive((0, 1))
    assert first.missing(first.arrive((0, 1))) == (1,)


WORLD = Channel("0", (0, 1))
AT_A_STEP = Snapshot(
    meeting=Meeting(
        "key", Channel("", (0, 1)), (1,), Op(5, Call(STEP, "", 0), None, None, False, True)
    )
)
IN_A_BARRIER = (ChannelSummary(WORLD, (Op(1, Call("barrier", "", 0), None, None, False, True),)),)


@pytest.mark.parametrize(
    ("peer", "activity", "stuck", "in_the_way"),
    [
        (Snapshot(), Activity.RUNNING, set(), set()),
        (Snapshot(), Activity.LEFT, {0}, set()),
        (Snapshot(), Activity.DEAD, {0}, set()),
        (Snapshot(finished=True), Activity.LEFT, set(), set()),
        # It arrived and raised later, and rank 0's snapshot is the older one.
        (Snapshot(positions={"key": 5}), Activity.LEFT, set(), set()),
        (Snapshot(summaries=IN_A_BARRIER), Activity.RUNNING, set(), {0}),
        (Snapshot(summaries=IN_A_BARRIER, positions={"key": 5}), Activity.RUNNING, set(), set()),
    ],
)
def test_a_wait_at_a_step_is_hopeless_only_if_the_peer_has_failed(
    peer, activity, stuck, in_the_way
):
    found = diagnose({0: AT_A_STEP, 1: peer}, {0: Activity.RUNNING, 1: activity})
    assert (found.stuck, found.in_the_way, bool(found.verdict)) == (stuck, in_the_way, bool(stuck))
