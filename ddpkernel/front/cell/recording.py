"""Enters a running part of a cell in the journal, and has it saved meanwhile if that is on.

If it fails, this is also where the ranks are told the place from which it will go on.
"""

from ddpkernel.front.cell.progress import CellProgress
from ddpkernel.front.context import Context, Interrupted
from ddpkernel.front.saves import unfinished
from ddpkernel.front.saves.automatic import AutomaticSaves
from ddpkernel.front.session.journal import with_statements
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.events import SUMMARY_STREAM, Warned
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.journal import Entry


class Recording:
    def __init__(self, context: Context, job: Job, entry: Entry, progress: CellProgress) -> None:
        self._context, self._job, self._entry, self._progress = context, job, entry, progress
        self._journal, every = context.session.journal, context.session.settings().save_every
        self._before = len(self._journal.entries)
        self._is_unasked = bool(every and every.is_default)
        self._noted_training = False
        self._unsaid: list[str] = []
        self._automatic = every and AutomaticSaves(
            context.session, context.saves, job, every, self._cells, self._say, self._on_save
        )

    def end(self) -> None:
        self._journal.add(self._so_far())
        if self._note_training():
            self._journal.step = max(member.snapshot.step for member in self._job.members)
        if self._automatic:
            self._automatic.end()

    async def finish(self, incident: Incident) -> None:
        context, automatic = self._context, self._automatic
        if incident.failed:
            await unfinished.settle(context.session, self._job, incident, self._noted_training)
        elif any(done.is_training for done in self._job.results.values()):
            self._journal.is_unfinished = False
        is_whole = not incident.needs_resume
        try:
            if automatic and automatic.wants_a_last_save and is_whole:
                context.publisher.note("Saving...")
                await context.execution.interruptible(automatic.save_at_the_end())
                context.publisher.note("")
            elif context.saves.in_background and not incident.failed:
                await context.execution.interruptible(context.saves.settle())
        except Interrupted:
            if not incident.failed:  # or it would hide the cell's own error
                raise
        finally:
            for text in self._unsaid:
                context.publisher.end()
                context.publisher.print(text, SUMMARY_STREAM)

    def _on_save(self, step: int) -> None:
        self._progress.mark("save", step)
        self._progress.store()

    def _note_training(self) -> bool:
        ran = self._job.statements
        self._journal.note_samples(ran, self._entry.world_size)
        trainings = [one for notes in ran.values() for one in notes if one.role == "training"]
        if trainings and not self._noted_training:
            self._noted_training = True
            self._journal.note_training(trainings[0].steps)
        return bool(trainings)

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
        self._note_training()
        return [*self._journal.entries[: self._before], self._so_far()]

    def _say(self, category: str, text: str) -> None:
        if self._is_unasked and not self._context.attended:
            self._unsaid.append(text)  # whether a run takes that long must not change its outputs
        else:
            for rank in self._job.ranks:
                self._context.publisher.add(rank, [Warned(category, text)])
