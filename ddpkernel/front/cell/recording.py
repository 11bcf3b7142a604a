"""Enters a running part of a cell in the journal, and has it saved meanwhile if that is on."""

from ddpkernel.front.context import Context
from ddpkernel.front.saves.automatic import AutomaticSaves
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.events import Warned
from ddpkernel.protocol.journal import Entry
from ddpkernel.recovery.journal import with_statements


class Recording:
    def __init__(self, context: Context, job: Job, entry: Entry) -> None:
        self._context, self._job, self._entry = context, job, entry
        self._journal, every = context.session.journal, context.session.settings().save_every
        self._before = len(self._journal.entries)
        self._warned: set[str] = set()
        self._automatic = every and AutomaticSaves(
            context.saves, job, every, self._cells, self._warn
        )

    def end(self) -> None:
        self._journal.add(self._so_far())
        self._journal.note_samples(self._job.statements, self._entry.world_size)
        if any(one.role == "training" for notes in self._job.statements.values() for one in notes):
            self._journal.step = max(member.snapshot.step for member in self._job.members)
        if self._automatic:
            self._automatic.end()

    def _so_far(self) -> Entry:
        ran, unfinished = dict(self._job.statements), self._job.unfinished()
        for member in self._job.members:
            # On NCCL a rank runs on past the statement in which it would have hung on gloo.
            if (held_up_at := member.snapshot.held_up_at) is not None:
                ran[member.rank] = [one for one in ran[member.rank] if one.issued < held_up_at]
                unfinished.add(member.rank)
            # Any statement that its GPU had yet to get through may be the one that broke it.
            while member.snapshot.gpu_error and ran[member.rank] and ran[member.rank][-1].queued:
                ran[member.rank] = ran[member.rank][:-1]
                unfinished.add(member.rank)
        return with_statements(self._entry, ran, unfinished)

    def _cells(self) -> list[Entry]:
        self._journal.note_samples(self._job.statements, self._entry.world_size)
        return [*self._journal.entries[: self._before], self._so_far()]

    def _warn(self, text: str) -> None:
        for rank in self._job.ranks if text not in self._warned else ():
            self._context.publisher.add(rank, [Warned("UserWarning", text)])
        self._warned.add(text)
