"""Follows an operation once it is issued: who waits for it, and when it is done."""

import functools
from typing import Any

import torch.distributed as dist

from ddpkernel.protocol.errors import CollectiveDeadlock
from ddpkernel.protocol.snapshots import Channel
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.op_log import OpLog, OpRecord
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.compat.c10d import untraced


class PendingOps:
    def __init__(self, groups: Groups, op_log: OpLog, rendezvous: Rendezvous) -> None:
        self._groups, self._op_log, self._rendezvous = groups, op_log, rendezvous
        self._watch_waits()
        c10d.wrap_future_wait(lambda wait: untraced(frames.with_visible_frame(wait)))

    def follow_on_nccl(self, entries: list[OpRecord], work: Any) -> None:
        for entry in entries:
            if cuda.capturing():  # it runs when the graph is replayed, out of our sight
                self._op_log.finish(entry)
                continue
            self._op_log.attach(entry, work or cuda.StreamMark())
            if work is None:
                self._hold_stream(entry)

    def _hold_stream(self, entry: OpRecord) -> None:
        if cuda.on_default_stream() and not entry.background:
            entry.blocking = True
            entry.blocks_after = entry.blocks_after or self._op_log.issued

    def _watch_waits(self) -> None:
        work_type: Any = dist.Work
        op_log, real_wait, real_is_completed = self._op_log, work_type.wait, work_type.is_completed

        @untraced
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            entries = list(op_log.entries_of(work) or ())
            if work in op_log.abandoned:
                raise CollectiveDeadlock(
                    "This operation was abandoned when its group was repaired, so its tensors "
                    "hold no result. Issue it again, on all ranks."
                )
            on_host = [entry for entry in entries if not entry.log.on_nccl]
            blocks = not (args or kwargs or frames.in_user_thread())  # not with a timeout
            for entry in on_host:
                entry.blocking = blocks
            try:
                if on_host and on_host[0].log.channel.any_source:
                    # It belongs to no connection yet, so closing them all would not end it.
                    result = self._rendezvous.run_abandonable(
                        lambda: real_wait(work, *args, **kwargs)
                    )
                else:
                    result = real_wait(work, *args, **kwargs)
            except BaseException:
                for entry in entries:
                    entry.blocking = False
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

        @functools.wraps(real_is_completed)
        @untraced
        def is_completed(work: Any) -> Any:
            for entry in op_log.entries_of(work) or ():
                entry.awaited = True
            return real_is_completed(work)

        work_type.wait, work_type.is_completed = wait, is_completed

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
