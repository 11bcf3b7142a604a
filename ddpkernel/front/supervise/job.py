"""A piece of a cell, running on some ranks."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from ddpkernel.cluster.channels import Message
from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankError, RankHandle
from ddpkernel.protocol.events import Ran
from ddpkernel.protocol.execute import Execute, Executed, Failure
from ddpkernel.protocol.incidents import Damage
from ddpkernel.protocol.verdicts import Activity

_LOOP_TARGETS = re.compile(r"\bfor\s(.+?)\sin\b")


class Job:
    def __init__(self, cluster: Cluster, token: str, requests: Mapping[int, Execute]) -> None:
        self._cluster, self.token = cluster, token
        self.members = [cluster.members[rank] for rank in requests]
        self.ranks = tuple(requests)
        self._first = next(iter(requests.values()), None)
        self.check = any(request.check for request in requests.values())
        self.issued_before = {member.rank: member.snapshot.issued for member in self.members}
        self.results: dict[int, Executed] = {}
        self.failures: dict[int, Failure] = {}
        self.survived: dict[int, tuple[Failure, ...]] = {}
        self.signalled: set[int] = set()  # by the kernel, which may overtake its own Halt
        self.halted = False  # so any operation that fails from now on may be one that we aborted
        self.on_failure: Callable[[], None] = lambda: None
        self.statements: dict[int, list[Ran]] = {rank: [] for rank in requests}
        for member in self.members:
            member.feed.statements = self.statements[member.rank]
            member.post(requests[member.rank]).add_done_callback(partial(self._returned, member))

    def _returned(self, member: RankHandle, reply: asyncio.Future[Message]) -> None:
        if reply.exception():
            return  # it died, and the cluster knows
        try:
            result = member.result(reply.result(), Executed)
        except RankError as error:  # the cell broke something that the rank itself needs
            result = Executed(member.snapshot, 0.0, Failure("RuntimeError", str(error)))
            member.feed.ended = self.token
        self.results[member.rank], member.seconds = result, result.seconds
        self.survived[member.rank] = result.survived
        if result.failure:
            # By our own clock, since hosts' clocks may differ.
            when = result.failure.time + (time.time() - result.sent) * bool(member.spec.store)
            failure = replace(result.failure, time=when)
            overtaken = member.rank in self.signalled and failure.ename == "KeyboardInterrupt"
            if overtaken and not failure.halted:
                failure = replace(failure, halted=True, traceback=())
            elif self.halted and failure.op_failed:  # a peer's abort came before its own Halt
                failure = replace(failure, halted=True)
            self.failures[member.rank] = failure
            self.on_failure()

    def own_up(self) -> bool:
        """Makes failures of the errors that Output widgets swallowed, and says if it did."""
        caught = {
            rank: done.caught
            for rank, done in self.results.items()
            if done.caught and rank not in self.failures
        }
        self.failures.update(caught)
        return bool(caught)

    @property
    def stepped_unevenly(self) -> bool:
        return len({done.steps for done in self.results.values()}) > 1

    def running(self) -> set[int]:
        return {m.rank for m in self.members if not m.death and m.rank not in self.results}

    def unfinished(self) -> set[int]:
        """The ranks that have not come to the end of their code."""
        return {rank for rank in self.ranks if rank not in self.results or rank in self.failures}

    def output_arrived(self) -> bool:
        return all(member.death or member.feed.ended == self.token for member in self.members)

    def on_device(self) -> bool:
        """Whether a rank has left the cell with its CUDA stream still in a collective."""
        for snapshot in (member.snapshot for member in self.members if not member.death):
            aborted = {group.key for group in snapshot.groups if group.aborted}
            live = (one for one in snapshot.summaries if one.channel.group not in aborted)
            if any(op.blocking for summary in live for op in summary.ops):
                return True
        return False

    def damage(self) -> Damage:
        targets = " ".join(_LOOP_TARGETS.findall(self._first.typed if self._first else ""))
        return Damage(
            self._first.cell_id if self._first else self.token,
            communicated=any(m.snapshot.issued != self.issued_before[m.rank] for m in self.members),
            stepped=any(result.steps for result in self.results.values()),
            loop_variables=frozenset(re.findall(r"\w+", targets)),
        )

    def activity(self) -> dict[int, Activity]:
        activity = dict.fromkeys(range(len(self._cluster.members)), Activity.ABSENT)
        activity.update(dict.fromkeys(self.results, Activity.LEFT))
        activity.update(dict.fromkeys(self.running(), Activity.RUNNING))
        activity.update({member.rank: Activity.DEAD for member in self._cluster.dead()})
        return activity
