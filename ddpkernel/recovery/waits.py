"""Works out which operations lack a partner, and whose."""

from collections import Counter
from collections.abc import Mapping

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Channel, ChannelSummary, Op, Snapshot
from ddpkernel.protocol.verdicts import Wait
from ddpkernel.recovery.mismatch import Summaries

_Inbox = tuple[str, int, int | None]  # group, receiver, tag


class Matching:
    """Compares the members' counts on every channel."""

    def __init__(
        self, snapshots: Mapping[int, Snapshot], summaries: Summaries, dead: set[int]
    ) -> None:
        self._summaries = summaries
        self._dead = dead
        self._members = {g.key: g.members for s in snapshots.values() for g in s.groups}
        self._missing: dict[tuple[Channel, int, bool], Ranks] = {}
        # Receives from any source can't be paired one by one, so they are paired by number.
        self._surplus: Counter[_Inbox] = Counter()
        self._wildcards: Counter[_Inbox] = Counter()
        for channel in summaries:
            if channel.any_source:
                self._wildcards[_inbox(channel)] += self.count(channel, channel.members[0])
            elif channel.tag is not None:
                sender, receiver = channel.members[0], channel.members[-1]
                sent = self.count(channel, sender) - self.count(channel, receiver)
                self._surplus[_inbox(channel)] += max(sent, 0)

    def count(self, channel: Channel, rank: int) -> int:
        summary = self._summaries[channel].get(rank)
        return summary.count if summary else 0

    def wait(self, rank: int, channel: Channel, op: Op, queued_too: bool = False) -> Wait | None:
        """Whom the op needs. With queued_too, that includes ranks that issued it behind another."""
        if channel.any_source:
            if op.seq <= self._surplus[_inbox(channel)]:
                return None
            others = tuple(r for r in self._members.get(channel.group, ()) if r != rank)
            return Wait(rank, channel, op, others)
        if self._wildcards and channel.tag is not None and rank == channel.members[0]:
            inbox = _inbox(channel)
            if 0 < self._surplus[inbox] <= self._wildcards[inbox]:
                return None
        key = (channel, op.seq, queued_too)
        if key not in self._missing:
            self._missing[key] = tuple(
                member
                for member in channel.members
                if self._reached(channel, member, queued_too) < op.seq
            )
        missing = self._missing[key]
        if self._dead and not op.done:
            missing = tuple(sorted(self._dead.intersection(channel.members).union(missing)))
        return Wait(rank, channel, op, missing) if missing else None

    def unmatched(self) -> list[Wait]:
        """For each rank and channel, the first op on record that some member has not issued."""
        waits = []
        for channel, summaries in self._summaries.items():
            if channel.any_source or len({self.count(channel, r) for r in channel.members}) > 1:
                for rank, summary in summaries.items():
                    found = (self.wait(rank, channel, op) for op in summary.ops)
                    waits += [wait] if (wait := next(filter(None, found), None)) else []
        return waits

    def _reached(self, channel: Channel, rank: int, queued_too: bool) -> int:
        summary: ChannelSummary | None = self._summaries[channel].get(rank)
        if summary is None:
            return 0
        return summary.count - summary.queued if queued_too else summary.count


def _inbox(channel: Channel) -> _Inbox:
    return channel.group, channel.members[-1], channel.tag
