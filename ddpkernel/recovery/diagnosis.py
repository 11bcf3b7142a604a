"""From snapshots to a verdict. It rests on what ranks have issued, never on how long they took.

Snapshots need not be simultaneous. Counts only grow and a blocked rank issues nothing, so a set
of ranks that each need another in the set, or one that has gone, was stuck when last seen.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import STEP, Op, Snapshot, Threads
from ddpkernel.protocol.verdicts import Activity, Deadlock, Verdict, Wait
from ddpkernel.recovery.mismatch import by_channel, find_mismatch
from ddpkernel.recovery.waits import Matching


class Diagnosis(NamedTuple):
    verdict: Verdict | None
    waits: tuple[Wait, ...]  # what blocked ranks wait for, whether or not it can still come
    stuck: frozenset[int]  # ranks that can never go on
    unmatched: tuple[Wait, ...]  # issued by some members only, which is fine while others run
    meetings: tuple[Wait, ...] = ()  # that some ranks have not come to
    in_the_way: frozenset[int] = frozenset()  # they wait at a step for ranks that wait for them


class _Block(NamedTuple):
    """A rank can go on as soon as any of these waits ends."""

    waits: tuple[Wait, ...]
    total: bool = True  # it issues nothing meanwhile, so it can be part of a cycle


def diagnose(snapshots: Mapping[int, Snapshot], activity: Mapping[int, Activity]) -> Diagnosis:
    summaries = by_channel(snapshots)
    # What a rank has issued on a GPU that has failed will never finish.
    lost = (r for r, s in snapshots.items() if s.gpu_error and activity[r] is Activity.LEFT)
    activity = {**activity, **dict.fromkeys(lost, Activity.DEAD)}
    dead = {rank for rank, state in activity.items() if state is Activity.DEAD}
    matching = Matching(snapshots, summaries, dead)
    blocks = {
        rank: found
        for rank, snapshot in snapshots.items()
        if rank not in dead and (found := _blocks(rank, snapshot, matching))
    }
    meetings = _meetings(snapshots)
    met = {w.rank: [_Block((w,))] for w in meetings if not w.op.done and w.rank not in dead}
    graph, in_the_way = _wait_graph(snapshots, activity, blocks, met)
    waits = tuple(graph.reason(rank) for rank in sorted(graph.blocks))
    waits += tuple(wait for wait in meetings if wait.rank in in_the_way - graph.blocks.keys())
    lacking = [wait for wait in matching.unmatched() if wait.rank not in dead]
    unmatched = tuple(wait for wait in lacking if not graph.excused(wait))
    running = Activity.RUNNING in activity.values()
    # A rank may be joining its own thread, whose partner will never come.
    abandoned = tuple(w for w in unmatched if w.op.background and graph.needs_gone(w))

    verdict: Verdict | None = find_mismatch(summaries)
    if verdict is None and graph.stuck:
        verdict = Deadlock(tuple(w for w in waits if w.rank in graph.stuck), graph.cycle())
    elif verdict is None and (left_over := abandoned if running else unmatched):
        verdict = Deadlock(left_over, unmatched=True)
    # No proof, since another rank's thread may yet come. The user should still hear of the wait.
    waits += tuple(
        wait
        for wait in lacking
        if wait.op.background
        and activity[wait.rank] is Activity.RUNNING
        and all(activity[rank] is not Activity.RUNNING for rank in wait.missing)
    )
    waits += tuple(
        replace(wait, guessed=True)
        for wait in lacking
        if snapshots[wait.rank].maybe_waiting and wait.rank not in blocks and not wait.op.done
    )
    return Diagnosis(verdict, waits, graph.stuck, unmatched, meetings, in_the_way)


def _meetings(snapshots: Mapping[int, Snapshot]) -> tuple[Wait, ...]:
    waits = []
    for rank, snapshot in snapshots.items():
        if meeting := snapshot.meeting:
            peers = ((peer, snapshots[peer]) for peer in meeting.awaited)
            missing = tuple(
                peer
                for peer, its in peers
                if its.positions.get(meeting.key, 0) < meeting.op.seq
                and not (its.finished and meeting.op.call.op == STEP)
            )
            waits += [Wait(rank, meeting.channel, meeting.op, missing)] if missing else []
    return tuple(waits)


def _wait_graph(
    snapshots: Mapping[int, Snapshot],
    activity: Mapping[int, Activity],
    blocks: Mapping[int, list[_Block]],
    meetings: Mapping[int, list[_Block]],
) -> tuple["_WaitGraph", frozenset[int]]:
    """With the ranks whose wait at a step is all that is wrong: torchrun has no such wait."""

    def graph(waiting: Collection[int]) -> _WaitGraph:
        added = {rank: [*meetings[rank], *blocks.get(rank, [])] for rank in waiting}
        return _WaitGraph(snapshots, activity, {**blocks, **added})

    whole = graph(meetings)
    optional = {
        rank
        for rank in whole.stuck.intersection(meetings)
        if (wait := meetings[rank][0].waits[0]).op.call.op == STEP and not whole.needs_gone(wait)
    }
    if optional and not (without := graph(meetings.keys() - optional)).stuck:
        return without, frozenset(optional)
    return whole, frozenset()


def _blocks(rank: int, snapshot: Snapshot, matching: Matching) -> list[_Block]:
    unfinished = [
        (summary.channel, op, matching.wait(rank, summary.channel, op, queued_too=True))
        for summary in snapshot.summaries
        for op in summary.ops
        if not (op.done or op.background) and op.seq <= summary.count - summary.queued
    ]
    blocks = [
        _Block((wait,), total=op.blocking)
        for _, op, wait in unfinished
        if wait and (op.blocking or op.awaited)
    ]
    # Gloo reports a send or recv as done only once Python has waited for it.
    pending = [wait for channel, _, wait in unfinished if wait or channel.tag is None]
    if snapshot.asleep and pending and all(pending):
        blocks.append(_Block(tuple(filter(None, pending))))
    return blocks


def _holds_host(op: Op) -> bool:
    return op.holds_host or not op.on_stream


class _WaitGraph:
    def __init__(
        self,
        snapshots: Mapping[int, Snapshot],
        activity: Mapping[int, Activity],
        blocks: Mapping[int, list[_Block]],
    ) -> None:
        self._snapshots, self._activity, self.blocks = snapshots, activity, blocks
        # One that is blocked only on its CUDA stream can still issue anything that is not on it.
        self._host_blocked = {
            rank
            for rank, found in blocks.items()
            if any(block.total and _holds_host(block.waits[0].op) for block in found)
        }
        # Assume that every blocked rank is stuck, and free those that can be freed.
        self.stuck = frozenset(blocks)
        while freed := {r for r in self.stuck if not self._hopeless_block(r, strictly=True)}:
            self.stuck -= freed
        # Then add those that merely await a rank that is stuck or gone.
        while doomed := {r for r in blocks.keys() - self.stuck if self._hopeless_block(r)}:
            self.stuck |= doomed

    def reason(self, rank: int) -> Wait:
        return (self._hopeless_block(rank) or self.blocks[rank][0]).waits[0]

    def excused(self, wait: Wait) -> bool:
        """Whether background threads may yet supply everything that the op lacks."""
        return all(self._thread_may_issue(rank, wait) for rank in wait.missing)

    def needs_gone(self, wait: Wait) -> bool:
        quantifier = all if wait.channel.any_source else any
        return quantifier(self._gone(rank, wait) for rank in wait.missing)

    def cycle(self) -> Ranks:
        """Ranks that wait for each other in a ring, if that is the only trouble."""
        reasons = {rank: self.reason(rank) for rank in self.stuck}
        if any(self.needs_gone(wait) for wait in reasons.values()):
            return ()
        path: dict[int, None] = {}
        rank = min(self.stuck)
        while rank not in path:
            path[rank] = None
            rank = min(self.stuck.intersection(reasons[rank].missing))
        return tuple(path)[list(path).index(rank) :]

    def _hopeless_block(self, rank: int, strictly: bool = False) -> _Block | None:
        blocks = (block for block in self.blocks[rank] if block.total or not strictly)
        return next((b for b in blocks if all(self._hopeless(w, strictly) for w in b.waits)), None)

    def _hopeless(self, wait: Wait, strictly: bool) -> bool:
        def cannot_issue(rank: int) -> bool:
            held = not strictly or wait.op.on_stream or rank in self._host_blocked
            return held and rank in self.stuck and not self._thread_may_issue(rank, wait)

        quantifier = all if wait.channel.any_source else any
        return quantifier(self._gone(rank, wait) or cannot_issue(rank) for rank in wait.missing)

    def _gone(self, rank: int, wait: Wait) -> bool:
        state = self._activity[rank]
        if state is Activity.RUNNING or self._thread_may_issue(rank, wait):
            return False
        # On NCCL a rank can leave the cell with the op issued, but queued behind another.
        return state is Activity.DEAD or not any(
            summary.channel == wait.channel and summary.count >= wait.op.seq
            for summary in self._snapshots.get(rank, Snapshot()).summaries
        )

    def _thread_may_issue(self, rank: int, wait: Wait) -> bool:
        if self._activity[rank] is Activity.DEAD or rank not in self._snapshots:
            return False
        needed = Threads.BUSY if wait.op.background else Threads.COMMUNICATING
        return self._snapshots[rank].threads >= needed
