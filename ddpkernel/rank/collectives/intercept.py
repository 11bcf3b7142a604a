"""Sees every collective, send and recv in torch's dispatcher, whether Python or C++ issued it.

That one place serves both backends. It records the operation, refuses it on a halted rank or an
aborted group, and redirects it to the group's substitute after a repair.
"""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace

from ddpkernel.protocol.errors import NO_COLLECTIVES_IN_A_SUBSHELL, CollectiveMismatch, UsageError
from ddpkernel.protocol.snapshots import Channel, Site
from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives import gloo_average
from ddpkernel.rank.collectives.arrivals import Arrivals
from ddpkernel.rank.collectives.claims import Claims
from ddpkernel.rank.collectives.groups import Group, Groups
from ddpkernel.rank.collectives.nccl_connections import NcclConnections
from ddpkernel.rank.collectives.op_log import ChannelLog, OpLog, OpRecord, Origin
from ddpkernel.rank.collectives.pending_ops import PendingOps
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.collectives.signatures import (
    OPERATORS,
    Schema,
    describe,
    has_gaps,
)
from ddpkernel.rank.compat import c10d, cuda, pipelining
from ddpkernel.rank.compat.c10d import BELOW_INTERCEPT, unbox_group, unbox_work, untraced
from ddpkernel.rank.interrupts import Interrupts

_MOST_ORIGINS = 1000
_GAPS = (
    "{} got a view whose elements are not next to each other. Gloo reads and writes the wrong "
    "ones without complaint: pass tensor.contiguous(), and copy the result back."
)
_IN_A_CHILD = (
    "This process is a child of a rank, and can't use the rank's process group. To give it one of "
    "its own, call init_process_group in it."
)


class Intercept:
    def __init__(
        self,
        groups: Groups,
        op_log: OpLog,
        rendezvous: Rendezvous,
        interrupts: Interrupts,
        claims: Claims,
        arrivals: Arrivals,
    ) -> None:
        self._arrivals = arrivals
        self._claims, self._main_thread = claims, threading.get_ident()
        self._groups, self._op_log = groups, op_log
        self._rendezvous, self._interrupts = rendezvous, interrupts
        self.check = self._forbidden = False
        self._by_backend: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
        self.library = self.register_kernels()
        self.pending_ops = PendingOps(groups, op_log, rendezvous)
        self.connections = NcclConnections(groups, op_log, rendezvous)
        for method in c10d.BACKEND_METHODS:
            patches.wrap(
                f"torch.distributed:ProcessGroup.{method}", partial(self._redirect, method)
            )
        for target in (t for t in patches.PATCHES if ":Backend." in t):
            patches.wrap(target, self._noting_bypass)

    def _noting_bypass(self, real: Any) -> Any:
        @untraced
        def method(backend: Any, *args: Any, **kwargs: Any) -> Any:
            if group := self._by_backend.get(backend):
                group.bypassed = True
                if backend in group.nccl and not real.__name__.startswith(("send", "recv")):
                    self.connections.make_communicator(group)
            return real(backend, *args, **kwargs)

        return method

    def register_kernels(self) -> torch.library.Library:
        """Registers a kernel for each c10d operator. Dropping the library removes them."""
        library = torch.library.Library("c10d", "IMPL")
        for name, operator in OPERATORS.items():
            if found := c10d.operator(name):
                schema, redispatch = Schema(operator, found[0]), found[1]
                if gloo_average.is_needed(operator):
                    redispatch = gloo_average.averaging(schema, redispatch)
                kernel = self._kernel(schema, redispatch)
                library.impl(name, kernel, "BackendSelect", with_keyset=True)
        return library

    @contextlib.contextmanager
    def forbidden(self) -> Iterator[None]:
        """While the kernel evaluates something for the user, and nobody watches for deadlocks."""
        self._forbidden = True
        try:
            yield
        finally:
            self._forbidden = False

    def _kernel(self, schema: Schema, redispatch: Callable[..., Any]) -> Callable[..., Any]:
        by_handle, op_log, at = self._groups.by_handle, self._op_log, schema.group

        @untraced
        def kernel(keys: Any, *args: Any) -> Any:
            keys &= BELOW_INTERCEPT
            group = by_handle.get(handle := id(unbox_group(args[at])))
            entry = self._begin(schema, group, args) if group else None
            if group is None and handle in self._groups.inherited:
                raise UsageError(_IN_A_CHILD)
            if group is None or entry is None:
                return redispatch(keys, *args)
            try:
                if group.boxed_substitute is not None:
                    args = (*args[:at], group.boxed_substitute, *args[at + 1 :])
                if entry.log.on_nccl:
                    return self._issue_on_nccl(
                        entry, group, schema, partial(redispatch, keys), args
                    )
                result = redispatch(keys, *args)
                if result is None or not group.followed_to_the_end:
                    op_log.finish(entry)
                else:
                    op_log.attach(entry, unbox_work(result[1] if type(result) is tuple else result))
                    entry.blocking = False
                return result
            except BaseException as error:
                self._failed(entry, group, error)
                raise

        return kernel

    def _failed(self, entry: OpRecord, group: Group, error: BaseException) -> None:
        group.faulted = True
        self._op_log.note_error(error)
        if not (group.aborted or self._interrupts.halted):
            self._claims.retract(self._key(entry))
            self._op_log.withdraw(entry)
            for key in _claims(entry, group, self._op_log.generation) if self.check else ():
                self._rendezvous.retract(key)

    def _begin(self, schema: Schema, group: Group, args: Sequence[Any]) -> OpRecord | None:
        on_main = threading.get_ident() == self._main_thread
        background = not on_main and frames.in_user_thread()
        if background:
            if frames.in_subshell():
                raise UsageError(NO_COLLECTIVES_IN_A_SUBSHELL)
        elif self._interrupts.halted:
            raise KeyboardInterrupt
        elif self._forbidden:
            raise UsageError("this communicates. Compute it in a cell, and compare the result.")
        if group.aborted:
            raise group.refusal()
        try:
            facts = schema.facts(args, len(group.members))
            log = self._channel_log(schema, group, args)
        except IndexError:  # an empty list, or a peer out of range: torch has the words for it
            if group.boxed_substitute is not None:
                raise ValueError(f"{schema.operator.name} got no tensor, or no such rank") from None
            return None
        if log is None:
            return None
        caller = sys._getframe(2) if on_main or background else frames.main_frame()
        frame = frames.cell_frame(caller)
        # NCCL pairs messages by their order alone, and a batched one never with a plain one.
        way = (args[schema.tag], group.batch is not None) if schema.tag and log.on_nccl else ()
        key = (schema, facts, way, frame and (frame.f_code.co_filename, frame.f_lineno))
        origin: Origin | None = log.origins.get(key)
        if origin is None:
            if len(log.origins) > _MOST_ORIGINS:
                log.origins.clear()
            call = describe(schema.operator, facts, group.members, *way)
            handshake = schema.tag is not None and pipelining.in_handshake(sys._getframe())
            call = replace(call, code=0) if handshake else call
            origin = log.origin(call, frame, group.arguments["group_rank"])
            origin = origin._replace(awaited_in_cpp=c10d.awaits_in_cpp(caller))
            if not (has_gaps(facts) or handshake):
                log.origins[key] = origin
            elif not (log.on_nccl or handshake):  # NCCL refuses it
                _warn(_GAPS.format(call.op), frame)
        return self._record(group, log, origin, background)

    def _record(self, group: Group, log: ChannelLog, origin: Origin, background: bool) -> OpRecord:
        if log.unfinished and not (log.on_nccl and cuda.capturing()):
            self._op_log.prune_oldest(log)
        entry = self._op_log.begin(log, origin, background)
        if entry.log.ordered and not (log.channel.any_source or group.bypassed):
            if self.check:
                claims = _claims(entry, group, self._op_log.generation).items()
                agrees = all(self._rendezvous.agrees(*claim) for claim in claims)
            else:
                agrees = self._claims.agrees(self._key(entry), origin.call.code)
            if not agrees:
                self._refuse(entry, group)
        if log.peers_key and not background:
            self._arrivals.note_collective(log.peers_key)
        return entry

    @contextlib.contextmanager
    def issuing_again(self, captured: list[OpRecord], frame: FrameType | None) -> Iterator[None]:
        """Records the operations of a CUDA graph that is replayed meanwhile."""
        self._interrupts.give_up_if_halted()
        entries, site, background = [], frames.site_of(frame), frames.in_user_thread()
        for one in captured:
            if group := self._groups.named(one.log.channel.group):
                log = self._op_log.channel_log(one.log.channel, on_nccl=True)
                origin = one.origin._replace(site=site, backward=False)
                entries.append(self._record(group, log, origin, background))
                entries[-1].on_stream = cuda.on_default_stream()
        try:
            yield
        except BaseException:
            for entry in reversed(entries):
                self._op_log.withdraw(entry)
            raise
        self.pending_ops.follow_on_nccl(entries, None)

    def _key(self, entry: OpRecord) -> int:
        """A number is used again after a refused operation, a repair, or a drop of messages."""
        log = entry.log
        renumbered = 0 if log.channel.tag is None else self._op_log.generation
        return hash((log.salt, entry.seq, log.withdrawn, self._rendezvous.epoch, renumbered))

    def _channel_log(self, schema: Schema, group: Group, args: Sequence[Any]) -> ChannelLog | None:
        tensor: Any = args[0] if isinstance(args[0], torch.Tensor) else args[0] or args[1]
        while type(tensor) in (list, tuple):
            tensor = tensor[0]
        if tensor.is_meta:
            return None
        on_nccl = bool(group.nccl) and cuda.holds(tensor)
        if schema.tag is None and (log := group.channel_logs.get(on_nccl)):
            return log
        members, tag = group.members, None
        if schema.tag is not None:
            tag = 0 if on_nccl else args[schema.tag]  # NCCL ignores tags
            peer = () if schema.peer is None else (group.members[args[schema.peer]],)
            members = (group.rank, *peer) if schema.operator.name == "send" else (*peer, group.rank)
        device = "cuda" if on_nccl and "gloo" in group.backend else ""
        log = self._op_log.channel_log(Channel(group.key, members, tag, device), on_nccl)
        log.on_nccl = on_nccl  # the group's creation may have opened the log
        if tag is None:
            group.channel_logs[on_nccl] = log
        elif schema.operator.name == "recv" and schema.peer is not None:
            # A receive from any source that is still open may take the message first.
            wildcards = self._op_log.channel_logs.get(
                Channel(group.key, (group.rank,), tag, device)
            )
            log.ordered &= not (wildcards and wildcards.entries)
        return log

    def _refuse(self, entry: OpRecord, group: Group) -> None:
        # It stays on record, where the front finds the mismatch.
        self._op_log.finish(entry)
        group.faulted = True
        call = entry.origin.call
        raise CollectiveMismatch(f"{call.op}({call.details}) differs from another rank's call.")

    def _issue_on_nccl(
        self, entry: OpRecord, group: Group, schema: Schema, issue: Any, args: Sequence[Any]
    ) -> Any:
        self._op_log.uses_nccl = True
        if group.batch is not None and entry.log.channel.tag is not None:
            # Kept from NCCL until the batch ends, so that one that an error cuts leaves it nothing.
            entry.blocking, entry.on_stream = False, cuda.on_default_stream()
            group.batch.append((entry, partial(issue, *args)))
            return c10d.finished_work()
        self.connections.meet(group, [entry])
        args = self.connections.in_its_own_pair(group, entry, schema, args)
        # First, since barrier waits in the call, as any does when the GPU's queue is full.
        entry.on_stream, entry.holds_host = cuda.on_default_stream(), True
        result = issue(*args)
        entry.blocking, entry.holds_host, entry.awaited = False, False, entry.holds_up_stream
        if group.batch is not None:
            group.batch.append((entry, lambda: None))
        else:
            boxed = result[1] if type(result) is tuple else result
            work = unbox_work(boxed)  # None for most synchronous calls
            self.pending_ops.follow_on_nccl([entry], work)
        return result

    def _redirect(self, name: str, real: Any) -> Any:
        @untraced
        def method(handle: Any, *args: Any, **kwargs: Any) -> Any:
            group = self._groups.by_handle.get(id(handle))
            if group is None:
                return real(handle, *args, **kwargs)
            if name == "_start_coalescing":
                self.connections.make_communicator(group)
            elif name == "_end_coalescing":
                self.connections.meet(group, [entry for entry, _ in group.batch or []])
                for _, issue in group.batch or []:
                    issue()
            result = real(group.substitute or handle, *args, **kwargs)
            if name == "_get_backend":
                self._by_backend[result] = group
            elif name == "_start_coalescing":
                group.batch = []
            elif name == "_end_coalescing":
                entries, group.batch = [entry for entry, _ in group.batch or []], None
                self.pending_ops.follow_on_nccl(entries, result)
            return result

        method.__name__ = name
        return method


def _warn(text: str, frame: FrameType | None) -> None:
    site = frames.site_of(frame) or Site("", 0)
    warnings.warn_explicit(text, UserWarning, site.file or "<unknown>", site.line)


def _claims(entry: OpRecord, group: Group, generation: int) -> dict[str, int]:
    """What --check compares, by key."""
    channel, call, own = entry.log.channel, entry.origin.call, group.arguments["group_rank"]
    ends = "" if channel.tag is None else f"{channel.members}{channel.tag}@{generation}"
    key = f"{channel.group}{channel.device}{ends}/{entry.seq}"
    return {
        key: call.code,
        **{f"{key}/{own}>{peer}": size for peer, size in enumerate(call.sends) if peer != own},
        **{f"{key}/{peer}>{own}": size for peer, size in enumerate(call.receives) if peer != own},
    }
