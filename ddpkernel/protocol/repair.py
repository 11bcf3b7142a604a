"""Watching and halting a rank, and repairing its process groups."""

from msgspec import Struct
from msgspec.structs import replace

from ddpkernel.protocol.snapshots import Settled, Snapshot


class GetSnapshot(Struct, frozen=True):
    """Ask for a Snapshot."""

    deep: bool = False  # with every operation on record


class DropChannels(Struct, frozen=True):
    """Forget these messages, and number later ones as if they had never been sent."""

    generation: int
    channels: tuple[Settled, ...]

    def applied_to(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot from before the rank obeyed, numbered as those after will be."""
        settled = {one.channel: one for one in self.channels}
        summaries = (
            settled[summary.channel].removed_from(summary)
            if summary.channel in settled
            else summary
            for summary in snapshot.summaries
        )
        return replace(snapshot, summaries=tuple(summary for summary in summaries if summary.ops))


class Halt(Struct, frozen=True):
    """Stop the request with this token, and release the rank from any collective."""

    token: str


class CheckGroups(Struct, frozen=True):
    """Ask an idle rank for a Snapshot, once any abort has ended."""


class RepairGroups(Struct, frozen=True):
    """Bring groups back in step. A rank with no group yet joins the default one."""

    token: str
    epoch: int
    rebuild: tuple[str, ...]
    discard: tuple[str, ...]
    disable: tuple[str, ...]  # until a lost host or link is back
    groups_named: int
    generation: int  # of the last DropChannels, for a fresh rank


def default_group_key(world_size: int) -> str:
    """The key of the default group that the kernel makes."""
    return group_key("0", tuple(range(world_size)), 0)


def group_key(name: str, members: tuple[int, ...], generation: int) -> str:
    # Two subgroups may share a name, and a destroyed group's name may come back.
    return f"{name}-{hash(members) & 0xFFFFFFFFFF:x}-{generation}"
