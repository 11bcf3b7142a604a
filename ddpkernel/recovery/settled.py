"""Finds the message channels that ranks can forget, since each message may have a new tag."""

from collections.abc import Mapping

from ddpkernel.protocol.snapshots import Settled, Snapshot
from ddpkernel.recovery.mismatch import by_channel

KEPT_CHANNELS = 256  # a rank, so that ordinary programs keep their whole history


def find_settled(snapshots: Mapping[int, Snapshot]) -> tuple[Settled, ...]:
    if all(len(snapshot.summaries) <= KEPT_CHANNELS for snapshot in snapshots.values()):
        return ()
    found = []
    for channel, summaries in by_channel(snapshots).items():
        if channel.tag is None or channel.any_source or len(summaries) < 2:
            continue
        sent, received = (summary.ops[-1] for summary in summaries.values())
        ordered = all(summary.ordered for summary in summaries.values())
        alike = sent.seq == received.seq and (sent.digest == received.digest or not ordered)
        finished = all(op.done for summary in summaries.values() for op in summary.ops)
        if alike and finished and sent.digest is not None:
            found.append(Settled(channel, sent.seq, sent.digest))
    return tuple(found)
