"""Follows an operation once it is issued: who waits for it, and when it is done."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from ddpkernel.protocol.errors import CollectiveDeadlock
from ddpkernel.protocol.snapshots import Channel
from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.op_log import OpLog, OpRecord
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.compat.c10d import untraced


class PendingOps:
    def __init__(self, groups: Groups, op_log: OpLog, rendezvous: Rendezvous) -> None:
        self._groups, self._op_log, self._rendezvous = groups, op_log, rendezvous
        self._by_future: weakref.WeakKeyDictionary[Any, list[OpRecord]] = (
            weakref.WeakKeyDictionary()
        )
        self.captured: list[OpRecord] = []  # by the latest CUDA graph
        patches.wrap("torch.distributed:Work.wait", self._watched_wait)
        patches.wrap("torch.distributed:Work.is_completed", self._watched_poll)
        patches.wrap("torch.distributed:Work.get_future", self._watched_get_future)
        patches.wrap("torch._C:Future.wait", self._watched_future_wait)
        patches.wrap("torch._C:Future.then", partial(self._deriving, lambda future: [future]))
        patches.wrap("torch._C:_collect_all", partial(self._deriving, lambda futures: futures))

    def follow_on_nccl(self, entries: list[OpRecord], work: Any) -> None:
        mark = None
        for entry in entries:
            if cuda.capturing():  # it runs when the graph is replayed
                self.captured.append(entry)
                self._op_log.finish(entry)
                continue
            self._op_log.attach(entry, work or (mark := mark or cuda.StreamMark()))
            if not entry.background:
                self._op_log.unmatched.append(entry)
            if work is None:
                self._hold_stream(entry)

    def _hold_stream(self, entry: OpRecord) -> None:
        entry.needed = entry.awaited = True
        if cuda.on_default_stream() and not entry.background:
            entry.blocking = True
            entry.blocks_after = entry.blocks_after or self._op_log.issued

    def _watched_wait(self, real_wait: Any) -> Any:
        op_log = self._op_log

        @untraced
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            entries = list(op_log.entries_of(work) or ())
            if work in op_log.abandoned:
                raise CollectiveDeadlock(
                    "This operation was abandoned when its group was repaired, so its tensors "
                    "hold no result. Issue it again, on all ranks."
                )
            on_host = [e for e in entries if not e.log.on_nccl or e.origin.call.op == "barrier"]
            blocks = not (args or kwargs or frames.in_user_thread())  # not with a timeout
            for entry in on_host:
                entry.blocking = entry.holds_host = blocks
            try:
                if on_host and on_host[0].log.channel.any_source:
                    # It belongs to no connection yet, so closing them all would not end it.
                    result = self._rendezvous.run_abandonable(
                        lambda: real_wait(work, *args, **kwargs)
                    )
                else:
                    result = real_wait(work, *args, **kwargs)
            except BaseException as error:
                op_log.note_error(error)
                for entry in entries:
                    entry.blocking = entry.holds_host = False
                    self._groups.fault(entry.log.channel.group)
                raise
            for entry in entries:
                if entry.log.on_nccl:
                    self._hold_stream(entry)
                elif entry.log.channel.any_source:
                    self._learn_source(entry, work)
                else:
                    op_log.finish(entry)
            return result

        return wait

    def _watched_poll(self, real: Any) -> Any:
        @untraced
        def is_completed(work: Any) -> Any:
            for entry in self._op_log.entries_of(work) or ():
                entry.awaited = True
            return real(work)

        return is_completed

    def _watched_get_future(self, real: Any) -> Any:
        @untraced
        def get_future(work: Any) -> Any:
            future = real(work)
            self._by_future[future] = list(self._op_log.entries_of(work) or ())
            return future

        return get_future

    def _deriving(self, parents: Callable[[Any], list[Any]], real: Any) -> Any:
        """Wraps a function whose future is done no sooner than those in its first argument."""

        @untraced
        def derive(source: Any, *args: Any, **kwargs: Any) -> Any:
            future = real(source, *args, **kwargs)
            entries = [e for parent in parents(source) for e in self._by_future.get(parent, ())]
            self._by_future[future] = [entry for entry in entries if not entry.done]
            return future

        return derive

    def _watched_future_wait(self, real: Any) -> Any:
        @untraced
        def wait_for_future(future: Any) -> Any:  # frames.py knows it by this name
            on_main = threading.current_thread() is threading.main_thread()
            entries = self._by_future.get(future, []) if on_main else []
            on_host = [entry for entry in entries if not entry.log.on_nccl]
            for entry in on_host:
                entry.blocking = True
            try:
                result = real(future)
            finally:
                for entry in on_host:
                    entry.blocking = False
            for entry in entries:
                if entry.log.on_nccl:
                    self._hold_stream(entry)
            return result

        return wait_for_future

    def _learn_source(self, entry: OpRecord, work: Any) -> None:
        channel = entry.log.channel
        sender = self._groups.members(channel.group)[c10d.source_of(work)]
        log = self._op_log.channel_log(
            Channel(channel.group, (sender, *channel.members), channel.tag), False
        )
        # With another receive open, there is no telling which of them took which message.
        log.ordered &= len(entry.log.entries) == 1 and not log.unfinished
        self._op_log.finish(self._op_log.begin(log, entry.origin, entry.background))
        self._op_log.withdraw(entry)
