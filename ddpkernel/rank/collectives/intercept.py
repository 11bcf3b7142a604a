"""Sees every collective, send and recv in torch's dispatcher, whether Python or C++ issued it.

That one place serves both backends. It records the operation, refuses it on a halted rank or a
cut group, and redirects it to the group's substitute after a repair.
"""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddpkernel.protocol.errors import CollectiveMismatch, UsageError
from ddpkernel.protocol.snapshots import Channel, Site
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.groups import Group, Groups
from ddpkernel.rank.collectives.op_log import Entry, Lane, Ledger, Origin
from ddpkernel.rank.collectives.pending_ops import Works
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.collectives.signatures import OPERATORS, Schema, describe, has_gaps
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.compat.c10d import BELOW_INTERCEPT, unbox_group, unbox_work, untraced
from ddpkernel.rank.interrupts import Interrupts

_MOST_ORIGINS = 1000
_MAIN_THREAD = threading.main_thread


class Intercept:
    def __init__(
        self, groups: Groups, ledger: Ledger, rendezvous: Rendezvous, interrupts: Interrupts
    ) -> None:
        self._groups, self._ledger = groups, ledger
        self._rendezvous, self._interrupts = rendezvous, interrupts
        self.check = self._forbidden = False
        self.library = self.register_kernels()
        self._works = Works(groups, ledger, rendezvous)
        for method in c10d.BACKEND_METHODS:
            self._redirect(method)

    def register_kernels(self) -> torch.library.Library:
        """They stay for as long as the library is held."""
        library = torch.library.Library("c10d", "IMPL")
        for name, operator in OPERATORS.items():
            if found := c10d.operator(name):
                kernel = self._kernel(Schema(operator, found[0]), found[1])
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
        by_handle, ledger, at = self._groups.by_handle, self._ledger, schema.group

        @untraced
        def kernel(keys: Any, *args: Any) -> Any:
            keys &= BELOW_INTERCEPT
            group = by_handle.get(id(unbox_group(args[at])))
            entry = self._begin(schema, group, args) if group else None
            if group is None or entry is None:
                return redispatch(keys, *args)
            try:
                if group.boxed_substitute is not None:
                    args = (*args[:at], group.boxed_substitute, *args[at + 1 :])
                if entry.lane.on_nccl:
                    return self._issue_on_nccl(entry, group, redispatch, keys, args)
                result = redispatch(keys, *args)
                if result is None:
                    ledger.finish(entry)
                else:
                    ledger.attach(entry, unbox_work(result[1] if type(result) is tuple else result))
                    entry.blocking = False
                return result
            except BaseException:
                group.faulted = True
                if not (group.cut or self._interrupts.halted):
                    ledger.withdraw(entry)
                    for key in _claims(entry, group) if self.check else ():
                        self._rendezvous.retract(key)
                raise

        return kernel

    def _begin(self, schema: Schema, group: Group, args: Sequence[Any]) -> Entry | None:
        on_main = threading.get_ident() == _MAIN_THREAD().ident
        background = not on_main and frames.in_user_thread()
        if self._interrupts.halted and not background:
            raise KeyboardInterrupt
        if self._forbidden and not background:
            raise UsageError("this communicates. Compute it in a cell, and compare the result.")
        if group.cut:
            raise group.refusal()
        try:
            facts = schema.facts(args, len(group.members))
            lane = self._lane(schema, group, args)
        except IndexError:  # an empty list, or a peer out of range: torch has the words for it
            if group.boxed_substitute is not None:
                raise ValueError(f"{schema.operator.name} got no tensor, or no such rank") from None
            return None
        if lane is None:
            return None
        frame = frames.cell_frame(
            sys._getframe(2) if on_main or background else frames.main_frame()
        )
        key = (schema, facts, frame and (frame.f_code.co_filename, frame.f_lineno))
        origin: Origin | None = lane.origins.get(key)
        if origin is None:
            if len(lane.origins) > _MOST_ORIGINS:
                lane.origins.clear()
            call = describe(schema.operator, facts, group.members)
            origin = lane.origin(call, frame, group.arguments["group_rank"])
            if not has_gaps(facts):
                lane.origins[key] = origin
            elif not lane.on_nccl:  # which refuses it
                _warn_of_gaps(call.op, frame)
        if lane.unfinished and not (lane.on_nccl and cuda.capturing()):
            self._ledger.prune(lane, oldest_only=True)
        entry = self._ledger.begin(lane, origin, background)
        if self.check and lane.ordered and not lane.channel.any_source:
            self._compare(entry, group)
        return entry

    def _lane(self, schema: Schema, group: Group, args: Sequence[Any]) -> Lane | None:
        tensor: Any = args[0] if isinstance(args[0], torch.Tensor) else args[0] or args[1]
        while type(tensor) in (list, tuple):
            tensor = tensor[0]
        if tensor.is_meta:
            return None
        on_nccl = bool(group.nccl) and tensor.is_cuda
        if schema.tag is None and (lane := group.lanes.get(on_nccl)):
            return lane
        members, tag = group.members, None
        if schema.tag is not None:
            tag = 0 if on_nccl else args[schema.tag]  # NCCL ignores tags
            peer = () if schema.peer is None else (group.members[args[schema.peer]],)
            members = (group.rank, *peer) if schema.operator.name == "send" else (*peer, group.rank)
        device = "cuda" if on_nccl and "gloo" in group.backend else ""
        lane = self._ledger.lane(Channel(group.key, members, tag, device), on_nccl)
        lane.on_nccl = on_nccl  # the group's creation may have opened the lane
        if tag is None:
            group.lanes[on_nccl] = lane
        elif schema.operator.name == "recv" and schema.peer is not None:
            # A receive from any source that is still open may take the message first.
            wildcards = self._ledger.lanes.get(Channel(group.key, (group.rank,), tag, device))
            lane.ordered &= not (wildcards and wildcards.entries)
        return lane

    def _compare(self, entry: Entry, group: Group) -> None:
        if not all(self._rendezvous.agrees(*claim) for claim in _claims(entry, group).items()):
            # It stays on record, where the front finds the mismatch.
            self._ledger.finish(entry)
            group.faulted = True
            call = entry.origin.call
            raise CollectiveMismatch(f"{call.op}({call.details}) differs from another rank's call.")

    def _issue_on_nccl(
        self,
        entry: Entry,
        group: Group,
        redispatch: Callable[..., Any],
        keys: Any,
        args: Sequence[Any],
    ) -> Any:
        channel = entry.lane.channel
        if channel.tag is not None and group.batch is None and len(set(channel.members)) == 2:
            # The first message between two ranks makes a communicator, in a wait like _connect's.
            [peer] = set(channel.members) - {group.rank}
            if peer not in group.met:
                self._rendezvous.meet(f"{group.key}/{sorted(channel.members)}", 2)
                group.met.add(peer)
        entry.on_stream = cuda.on_default_stream()  # first, since barrier waits in the call
        result = redispatch(keys, *args)
        entry.blocking, entry.awaited = False, True
        if group.batch is not None:
            group.batch.append(entry)
        else:
            boxed = result[1] if type(result) is tuple else result
            self._works.follow_on_nccl(
                [entry], unbox_work(boxed)
            )  # None for most synchronous calls
        return result

    def _redirect(self, name: str) -> None:
        real = getattr(dist.ProcessGroup, name)

        @untraced
        def method(handle: Any, *args: Any, **kwargs: Any) -> Any:
            group = self._groups.by_handle.get(id(handle))
            if group is None:
                return real(handle, *args, **kwargs)
            result = real(group.substitute or handle, *args, **kwargs)
            if name == "_start_coalescing":
                group.batch = []
            elif name == "_end_coalescing":
                entries, group.batch = group.batch or [], None
                self._works.follow_on_nccl(entries, result)
            return result

        method.__name__ = name
        setattr(dist.ProcessGroup, name, method)


def _warn_of_gaps(op: str, frame: FrameType | None) -> None:
    site = frames.site_of(frame) or Site("", 0)
    text = (
        f"{op} got a view whose elements are not next to each other. Gloo reads and writes the "
        "wrong ones without complaint: pass tensor.contiguous(), and copy the result back."
    )
    warnings.warn_explicit(text, UserWarning, site.file or "<unknown>", site.line)


def _claims(entry: Entry, group: Group) -> dict[str, int]:
    """What --check compares, by key."""
    channel, call, own = entry.lane.channel, entry.origin.call, group.arguments["group_rank"]
    ends = "" if channel.tag is None else f"{channel.members}{channel.tag}"
    key = f"{channel.group}{channel.device}{ends}/{entry.seq}"
    return {
        key: call.code,
        **{f"{key}/{own}>{peer}": size for peer, size in enumerate(call.sends) if peer != own},
        **{f"{key}/{peer}>{own}": size for peer, size in enumerate(call.receives) if peer != own},
    }
