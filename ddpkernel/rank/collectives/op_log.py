"""The record of every operation that this rank has issued on a process group."""

import contextlib
import functools
import itertools
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.repair import DropChannels
from ddpkernel.protocol.snapshots import (
    LAST_OP_BYTES,
    LAST_OP_SEQ_BYTES,
    Call,
    Channel,
    ChannelSummary,
    LastOp,
    Meeting,
    Op,
    Site,
    balance_of,
    chain,
)
from ddpkernel.rank import frames
from ddpkernel.rank.collectives import claims
from ddpkernel.rank.compat import c10d

_REMEMBERED = 4096
_REMEMBERED_ERRORS = 64
_REPORTED = 4
# Torch's own, since the patched ones would take our calls for the user's.
_poll, _wait, _future_of = dist.Work.is_completed, dist.Work.wait, dist.Work.get_future


class Origin(NamedTuple):
    """What all operations from one line with one signature share."""

    call: Call
    site: Site | None
    last_op: bytes
    backward: bool
    balance: int
    awaited_in_cpp: bool = False  # where we can't see it


class OpRecord:
    __slots__ = (
        "awaited", "background", "balance", "blocking", "blocks_after", "digest", "done",
        "holds_host", "issued", "log", "needed", "on_stream", "origin", "seq", "serial", "work",
    )  # fmt: skip

    def __init__(self, log: "ChannelLog", origin: Origin, serial: int, background: bool) -> None:
        self.log, self.origin, self.serial, self.background = log, origin, serial, background
        self.follow(log.entries[-1] if log.entries else None)
        self.issued = time.monotonic()
        self.work: Any = None
        self.done = self.awaited = False
        self.needed = False  # on NCCL: some stream waits for it
        self.blocking = True  # until the backend has taken it, which can itself block
        self.holds_host = False  # on NCCL: the host waits for it too
        self.on_stream = False  # issued on NCCL from the default stream
        self.blocks_after: int | None = None  # holds up that stream's later serials

    def follow(self, last: "OpRecord | None") -> None:
        """Numbers it as the one after `last`."""
        self.seq: int = last.seq + 1 if last else 1
        self.digest: int = chain(last.digest if last else 0, self.origin.call.code)
        self.balance: int = (last.balance if last else 0) + self.origin.balance

    @property
    def holds_up_stream(self) -> bool:
        """On NCCL: whether later kernels wait for it."""
        return self.needed or self.origin.backward or self.origin.awaited_in_cpp

    def op(self, now: float) -> Op:
        live = not self.done
        return Op(
            self.seq, self.origin.call, self.origin.site, self.digest, self.done,
            live and self.blocking, live and self.awaited, self.background, now - self.issued,
            self.origin.backward, self.on_stream, self.balance, live and self.holds_host,
        )  # fmt: skip


@dataclass
class Waiting:
    """A Meeting, as the rank that waits keeps it."""

    key: str
    position: int
    channel: Channel
    awaited: Ranks
    call: Call
    since: float
    site: Site | None = None
    over: bool = False  # an error has ended it

    def meeting(self) -> Meeting:
        age = time.monotonic() - self.since
        op = Op(self.position, self.call, self.site, None, self.over, not self.over, age=age)
        return Meeting(self.key, self.channel, self.awaited, op)


@functools.lru_cache(maxsize=1024)
def peers_key(members: Ranks) -> str:
    return f"peers {hash(members)}"


class ChannelLog:
    """This rank's side of a channel."""

    def __init__(self, channel: Channel, on_nccl: bool) -> None:
        self.channel = channel
        self.on_nccl = on_nccl
        self.salt = claims.salt(
            f"{channel.group} {channel.members[:2]} {channel.tag} {channel.device}"
        )
        self.peers_key = peers_key(tuple(sorted(channel.members))) if channel.tag is None else ""
        self.entries: deque[OpRecord] = deque(maxlen=_REMEMBERED)
        self.unfinished: dict[OpRecord, None] = {}
        self.origins: dict[object, Origin] = {}
        self.ordered = True
        self.withdrawn = 0

    def origin(self, call: Call, frame: FrameType | None, position: int = 0) -> Origin:
        """`position` is this rank's in the group."""
        site = frames.site_of(frame)
        record = msgspec.json.encode(LastOp(self.channel, call, site))
        record = record[: LAST_OP_BYTES - LAST_OP_SEQ_BYTES - 1] + b"\0"
        return Origin(call, site, record, c10d.in_backward(), balance_of(call, position))


class OpLog:
    """Written by whichever thread communicates, and read by the control thread.

    The lock guards numbering only, and is never held while an operation blocks.
    """

    def __init__(self, last_op_fd: int) -> None:
        self.channel_logs: dict[Channel, ChannelLog] = {}
        self._by_group: dict[str, dict[Channel, ChannelLog]] = {}
        self.issued = 0
        self.uses_nccl = False
        self.generation = 0  # of the last DropChannels
        self.communicators: set[int] = set()  # user threads that have issued something
        self.abandoned: weakref.WeakSet[Any] = weakref.WeakSet()
        self.errors: deque[str] = deque(maxlen=_REMEMBERED_ERRORS)  # of operations, in this cell
        self.unmatched: deque[OpRecord] = deque(maxlen=_REMEMBERED)  # see matching.py
        self.waiting: Waiting | None = None
        self.held_up: list[OpRecord] = []  # its streams, until an abort in this cell
        self._lock = threading.RLock()
        self._by_work: dict[int, list[OpRecord]] = {}
        self._last_op = mmap.mmap(last_op_fd, LAST_OP_BYTES)
        self._last_seq = memoryview(self._last_op)[:LAST_OP_SEQ_BYTES].cast("Q")
        self._last_origin: Origin | None = None

    def channel_log(self, channel: Channel, on_nccl: bool) -> ChannelLog:
        return self.channel_logs.get(channel) or self._open(ChannelLog(channel, on_nccl))

    def _open(self, log: ChannelLog) -> ChannelLog:
        with self._lock:
            log = self.channel_logs.setdefault(log.channel, log)
            self._by_group.setdefault(log.channel.group, {})[log.channel] = log
            return log

    def begin(self, log: ChannelLog, origin: Origin, background: bool) -> OpRecord:
        with self._lock:
            if not log.entries:  # it may have been dropped since it was looked up
                log = self._open(log)
            self.issued += 1
            entry = OpRecord(log, origin, self.issued, background)
            log.unfinished[entry] = None
            log.entries.append(entry)
            if background:
                self.communicators.add(threading.get_ident())
            if origin is not self._last_origin:
                self._last_origin, end = origin, LAST_OP_SEQ_BYTES + len(origin.last_op)
                self._last_op[LAST_OP_SEQ_BYTES:end] = origin.last_op
            self._last_seq[0] = entry.seq
            return entry

    @contextlib.contextmanager
    def waits(self, waiting: Waiting) -> Iterator[None]:
        """One that an error ends stays on record, so that the error can name it."""
        self.waiting = waiting
        try:
            yield
        except BaseException:
            waiting.over = True
            raise
        self.waiting = None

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
        """Takes back an operation that the backend refused, or that belongs to another channel."""
        self.finish(entry)
        with self._lock:
            self._erase_last_op()
            entry.log.withdrawn += 1
            entries, later = entry.log.entries, []
            while entries and entries[-1].serial > entry.serial:
                later.append(entries.pop())
            if entries and entries[-1] is entry:
                entries.pop()
            for other in reversed(later):
                other.follow(entries[-1] if entries else None)
                entries.append(other)
            self._drop_if_empty(entry.log)

    def drop(self, request: DropChannels) -> None:
        with self._lock:
            self._erase_last_op()
            for settled in request.channels:
                if log := self.channel_logs.get(settled.channel):
                    while log.entries and log.entries[0].seq <= settled.count:
                        log.entries.popleft()
                    for entry in log.entries:
                        code = entry.origin.call.code
                        entry.seq, entry.digest = settled.rebase(entry.seq, entry.digest, code)
                    self._drop_if_empty(log)
            self.generation = request.generation

    def _drop_if_empty(self, log: ChannelLog) -> None:
        if log.channel.tag is not None and not log.entries:
            self.channel_logs.pop(log.channel, None)
            self._by_group.get(log.channel.group, {}).pop(log.channel, None)

    def prune_oldest(self, log: ChannelLog) -> None:
        try:
            while log.unfinished and self._finish_if_completed(next(iter(log.unfinished))):
                pass
        except (RuntimeError, StopIteration):  # another thread has changed them
            return

    def _finish_if_completed(self, entry: OpRecord) -> bool:
        if (work := entry.work) is None or not _is_completed(work):
            return False
        self._note_outcome(entry, work)
        self.finish(entry)
        return True

    def note_error(self, error: BaseException) -> None:
        if isinstance(error, RuntimeError) and (line := str(error).strip().partition("\n")[0]):
            self.errors.append(line)

    def _note_outcome(self, entry: OpRecord, work: Any) -> None:
        """Notes the error of a completed operation that C++ awaits, as DDP does its own."""
        if not entry.log.on_nccl and entry.log.channel.tag is None:
            try:
                _wait(work)
            except RuntimeError as error:
                self.note_error(error)

    def _note_early_error(self, work: Any) -> None:
        """Gloo fails the future, which DDP waits on, a moment before the Work."""
        try:
            future = _future_of(work)
        except RuntimeError:  # a send or a receive has none
            return
        if future.done():
            try:
                future.value()
            except RuntimeError as error:
                self.note_error(error)

    def came_from_an_operation(self, text: str) -> bool:
        """Whether an exception with this text is, or wraps, the error of one in this cell."""
        for entry in _unfinished(self._logs()):
            if (work := entry.work) is None:
                continue
            if _is_completed(work):
                self._note_outcome(entry, work)
            elif not entry.log.on_nccl:
                self._note_early_error(work)
        return any(error in text for error in list(self.errors))

    def _logs(self) -> list[ChannelLog]:
        return list(self.channel_logs.values())

    def issued_after(self, serial: int, most: int) -> list[tuple[int, float]]:
        """When each operation was, with a key that its other ranks give it too."""
        found = []
        with self._lock:
            for log in self.channel_logs.values():
                recent = itertools.takewhile(lambda e: e.serial > serial, reversed(log.entries))
                found += [
                    (hash((log.salt, e.seq)), e.issued) for e in itertools.islice(recent, most)
                ]
        return found[:most]

    def logs_of(self, group: str) -> list[ChannelLog]:
        return list(self._by_group.get(group, {}).values())

    def _pruned(self, logs: list[ChannelLog]) -> list[OpRecord]:
        """What is still unfinished on them."""
        for entry in _unfinished(logs):
            self._finish_if_completed(entry)
        return _unfinished(logs)

    def has_unfinished(self, group: str, foreground_only: bool) -> bool:
        return any(
            not (foreground_only and e.background) for e in self._pruned(self.logs_of(group))
        )

    def has_running(self, group: str) -> bool:
        """Whether gloo's threads are at work on a collective. A message has no thread."""
        logs = [log for log in self.logs_of(group) if log.channel.tag is None and not log.on_nccl]
        works = (entry.work for entry in _unfinished(logs))
        return any(work is not None and not _is_completed(work) for work in works)

    def oldest_on_nccl(self, blocking_only: bool = False) -> OpRecord | None:
        unfinished = self._pruned([log for log in self._logs() if log.on_nccl])
        entries = (entry for entry in unfinished if entry.blocking or not blocking_only)
        return min(entries, key=lambda entry: entry.serial, default=None)

    def abandon(self, group: str) -> None:
        """Marks what is unfinished on a group that is being aborted: it will hold no result."""
        # No pruning: a peer's abort ends operations too.
        unfinished = _unfinished(self.logs_of(group))
        self.abandoned.update(entry.work for entry in unfinished if entry.work is not None)
        self.held_up += [
            e for e in unfinished if e.log.on_nccl and (e.blocking or e.holds_up_stream)
        ]
        self.held_up.sort(key=lambda entry: entry.serial)

    def ran_past(self) -> Op | None:
        """As in TrainingState."""
        queued = (entry for entry in self.held_up if entry.holds_up_stream)
        read = (entry for entry in queued if entry.origin.call.op not in ("barrier", "send"))
        return next((entry.op(time.monotonic()) for entry in read), None)

    def _erase_last_op(self) -> None:
        self._last_origin = None
        self._last_op[LAST_OP_SEQ_BYTES] = 0

    def forget(self, group: str) -> None:
        with self._lock:
            self._erase_last_op()
            logs = [self.channel_logs.pop(channel) for channel in self._by_group.pop(group, ())]
            kept = [entry for entry in self.unmatched if entry.log not in logs]
            self.unmatched = deque(kept, _REMEMBERED)
        for entry in _unfinished(logs):
            self.finish(entry)

    def summaries(self, deep: bool) -> tuple[int, tuple[ChannelSummary, ...]]:
        """The generation, and each channel's summary as numbered in it."""
        unfinished = self._pruned(self._logs())
        held_after = min((e.blocks_after for e in unfinished if e.blocks_after), default=None)
        with self._lock:
            now, logs = time.monotonic(), (log for log in self._logs() if log.entries)
            return self.generation, tuple(_summary(log, deep, held_after, now) for log in logs)


def _unfinished(logs: list[ChannelLog]) -> list[OpRecord]:
    return [entry for log in logs for entry in list(log.unfinished)]


def _summary(log: ChannelLog, deep: bool, held_after: int | None, now: float) -> ChannelSummary:
    entries, unfinished = list(log.entries), list(log.unfinished)
    shown = {*(entries if deep else entries[-_REPORTED:]), *unfinished[:64]}
    shown.update(entry for entry in unfinished if entry.blocking and not log.on_nccl)
    queued = sum(e.on_stream and e.serial > held_after for e in unfinished) if held_after else 0
    ops = tuple(entry.op(now) for entry in sorted(shown, key=lambda entry: entry.seq))
    return ChannelSummary(log.channel, ops, queued, log.ordered)


def _is_completed(work: Any) -> bool:
    try:
        return bool(_poll(work) if isinstance(work, dist.Work) else work.is_completed())
    except RuntimeError:  # a poisoned CUDA context: the op will never run
        return True
