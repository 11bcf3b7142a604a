"""The record of every operation that this rank has issued on a process group."""

import mmap
import threading
import time
import weakref
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

import msgspec

from ddpkernel.protocol.snapshots import (
    LAST_OP_BYTES,
    LAST_OP_SEQ_BYTES,
    Call,
    Channel,
    ChannelSummary,
    LastOp,
    Op,
    Site,
    balance_of,
    chain,
)
from ddpkernel.rank import frames
from ddpkernel.rank.compat import c10d

_REMEMBERED = 4096
_REPORTED = 4


class Origin(NamedTuple):
    """What all operations from one line with one signature share."""

    call: Call
    site: Site | None
    last_op: bytes
    backward: bool
    balance: int


class OpRecord:
    __slots__ = (
        "awaited",
        "background",
        "balance",
        "blocking",
        "blocks_after",
        "digest",
        "done",
        "issued",
        "log",
        "on_stream",
        "origin",
        "seq",
        "serial",
        "work",
    )  # fmt: skip

    def __init__(self, log: "ChannelLog", origin: Origin, serial: int, background: bool) -> None:
        last = log.entries[-1] if log.entries else None
        self.log, self.origin, self.serial, self.background = (
            log,
            origin,
            serial,
            background,
        )
        self.seq: int = last.seq + 1 if last else 1
        self.digest: int = chain(last.digest if last else 0, origin.call.code)
        self.balance: int = (last.balance if last else 0) + origin.balance
        self.issued = time.monotonic()
        self.work: Any = None
        self.done = self.awaited = False
        self.blocking = True  # until the backend has taken it, which can itself block
        self.on_stream = False  # issued on NCCL from the default stream
        self.blocks_after: int | None = None  # holds up that stream's later serials

    def op(self, now: float) -> Op:
        live = not self.done
        return Op(
            self.seq, self.origin.call, self.origin.site, self.digest, self.done,
            live and self.blocking, live and self.awaited, self.background, now - self.issued,
            self.origin.backward, self.on_stream, self.balance,
        )  # fmt: skip


class ChannelLog:
    """This rank's side of a channel."""

    def __init__(self, channel: Channel, on_nccl: bool) -> None:
        self.channel = channel
        self.on_nccl = on_nccl
        self.entries: deque[OpRecord] = deque(maxlen=_REMEMBERED)
        self.unfinished: dict[OpRecord, None] = {}
        self.origins: dict[object, Origin] = {}
        self.ordered = True

    def origin(self, call: Call, frame: FrameType | None, position: int = 0) -> Origin:
        """`position` is this rank's in the group."""
        site = frames.site_of(frame)
        record = msgspec.json.encode(LastOp(self.channel, call, site))
        record = record[: LAST_OP_BYTES - LAST_OP_SEQ_BYTES - 1] + b"\0"
        return Origin(call, site, record, c10d.in_backward(), balance_of(call, position))


class OpLog:
    """Written by whichever thread communicates, and read by the control thread without a lock."""

    def __init__(self, last_op_fd: int) -> None:
        self.channel_logs: dict[Channel, ChannelLog] = {}
        self.issued = 0
        self.communicators: set[int] = set()  # user threads that have issued something
        self.abandoned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._by_work: dict[int, list[OpRecord]] = {}
        self._last_op = mmap.mmap(last_op_fd, LAST_OP_BYTES)
        self._last_origin: Origin | None = None

    def channel_log(self, channel: Channel, on_nccl: bool) -> ChannelLog:
        return self.channel_logs.get(channel) or self.channel_logs.setdefault(
            channel, ChannelLog(channel, on_nccl)
        )

    def begin(self, log: ChannelLog, origin: Origin, background: bool) -> OpRecord:
        self.issued += 1
        entry = OpRecord(log, origin, self.issued, background)
        log.unfinished[entry] = None
        log.entries.append(entry)
        if background:
            self.communicators.add(threading.get_ident())
        if origin is not self._last_origin:
            self._last_origin = origin
            self._last_op[LAST_OP_SEQ_BYTES : LAST_OP_SEQ_BYTES + len(origin.last_op)] = (
                origin.last_op
            )
        self._last_op[:LAST_OP_SEQ_BYTES] = entry.seq.to_bytes(LAST_OP_SEQ_BYTES, "little")
        return entry

    def attach(self, entry: OpRecord, work: Any) -> None:
        entry.work = work
        self._by_work.setdefault(id(work), []).append(entry)

    def entries_of(self, work: Any) -> list[OpRecord] | None:
        return self._by_work.get(id(work))

    def finish(self, entry: OpRecord) -> None:
        # A Work keeps its tensors alive, so it is let go as early as possible.
        self._by_work.pop(id(entry.work), None)
        entry.done, entry.work = True, None
        entry.log.unfinished.pop(entry, None)

    def withdraw(self, entry: OpRecord) -> None:
        """The backend refused the operation, or it turned out to belong to another channel."""
        self.finish(entry)
        self._erase_last_op()
        if entry.log.entries and entry.log.entries[-1] is entry:
            entry.log.entries.pop()
        elif entry in entry.log.entries:
            entry.log.entries.remove(entry)
            for later in entry.log.entries:
                later.seq -= later.seq > entry.seq

    def prune(self, log: ChannelLog, oldest_only: bool = False) -> None:
        for entry in list(log.unfinished):
            if (work := entry.work) is not None and _is_completed(work):
                self.finish(entry)
            elif oldest_only:
                return

    def has_unfinished(self, group: str, foreground_only: bool) -> bool:
        logs = [log for log in list(self.channel_logs.values()) if log.channel.group == group]
        for log in logs:
            self.prune(log)
        unfinished = (entry for log in logs for entry in list(log.unfinished))
        return any(not (foreground_only and entry.background) for entry in unfinished)

    def has_running(self, group: str) -> bool:
        """Whether gloo's threads are at work on a collective. A message has no thread."""
        logs = [log for log in list(self.channel_logs.values()) if log.channel.group == group]
        entries = (e for log in logs if log.channel.tag is None for e in list(log.unfinished))
        works = (entry.work for entry in entries if not entry.log.on_nccl)
        return any(work is not None and not _is_completed(work) for work in works)

    def oldest_on_nccl(self, blocking_only: bool = False) -> OpRecord | None:
        logs = [log for log in list(self.channel_logs.values()) if log.on_nccl]
        for log in logs:
            self.prune(log)
        entries = (
            e for log in logs for e in list(log.unfinished) if e.blocking or not blocking_only
        )
        return min(entries, key=lambda entry: entry.serial, default=None)

    def abandon(self, group: str) -> None:
        """The group is being aborted: what is unfinished now will hold no result."""
        for log in list(self.channel_logs.values()):
            if log.channel.group == group:  # no pruning: a peer's abort ends them too
                self.abandoned.update(e.work for e in list(log.unfinished) if e.work is not None)

    def _erase_last_op(self) -> None:
        self._last_origin = None
        self._last_op[LAST_OP_SEQ_BYTES] = 0

    def forget(self, group: str) -> None:
        self._erase_last_op()
        for channel in [channel for channel in self.channel_logs if channel.group == group]:
            for entry in list(self.channel_logs.pop(channel).unfinished):
                self.finish(entry)

    def summaries(self, deep: bool) -> tuple[ChannelSummary, ...]:
        logs = list(self.channel_logs.values())
        for log in logs:
            self.prune(log)
        unfinished = [entry for log in logs for entry in list(log.unfinished)]
        held_after = min((e.blocks_after for e in unfinished if e.blocks_after), default=None)
        now = time.monotonic()
        return tuple(_summary(log, deep, held_after, now) for log in logs if log.entries)


def _summary(log: ChannelLog, deep: bool, held_after: int | None, now: float) -> ChannelSummary:
    entries, unfinished = list(log.entries), list(log.unfinished)
    shown = {*(entries if deep else entries[-_REPORTED:]), *unfinished[:64]}
    shown.update(entry for entry in unfinished if entry.blocking and not log.on_nccl)
    queued = sum(e.on_stream and e.serial > held_after for e in unfinished) if held_after else 0
    ops = tuple(entry.op(now) for entry in sorted(shown, key=lambda entry: entry.seq))
    return ChannelSummary(log.channel, ops, queued, log.ordered)


def _is_completed(work: Any) -> bool:
    try:
        # The original, which the intercept does not take for the user's polling.
        return bool(getattr(type(work).is_completed, "__wrapped__", type(work).is_completed)(work))
    except RuntimeError:  # a poisoned CUDA context: the op will never run
        return True
