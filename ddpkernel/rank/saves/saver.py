"""Stages saves, and holds the one that is being written. There is never more than one."""

import importlib
import time
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ddpkernel.host.memory import free_bytes
from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.events import Mark, RankEvent, Warned
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.saves import Inventory, Stage
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.saves.staging import Earlier, Staged, Stager
from ddpkernel.rank.state import randomness
from ddpkernel.rank.training.optimizers import Optimizers, steps_of

if TYPE_CHECKING:
    from ddpkernel.rank.saves.writing import Writing

_UNCLAIMED_SECONDS = 5.0
_SHARE_OF_FREE_MEMORY = 0.5  # that all the host's ranks may take for copies


def imported(name: str, device: torch.device) -> Any:
    """Torch's checkpointing takes a second to import, so only those who need it pay for it."""
    states = randomness.default_states(device)
    module = importlib.import_module(f"ddpkernel.rank.saves.{name}")
    randomness.set_default_states(device, states)
    return module


class Saver:
    def __init__(
        self,
        stager: Stager,
        spec: RankSpec,
        optimizers: Optimizers,
        groups: Groups,
        health: cuda.Health,
        emit: Callable[[RankEvent], None],
    ) -> None:
        self._stager, self._spec, self._emit = stager, spec, emit
        self._optimizers, self._groups, self._health = optimizers, groups, health
        self._writing: Writing | None = None

    def refuse_if_lost(self) -> None:
        if error := self._health.error():
            raise SaveError(f"all that was on the GPU is lost ({error}).")

    def _gather(
        self, stack: Sequence[types.FrameType] = (), earlier: Earlier | None = None
    ) -> Staged:
        self.refuse_if_lost()
        return self._stager.gather(stack, earlier)

    def survey(self, _: object) -> Inventory:
        return self._gather().survey()

    def stage(self, request: Stage) -> None:
        self.drop("")
        staged = self._gather()
        if request.copy:
            self._copy_if_there_is_room(staged)
        self._hold(request.label, staged)

    def copy(self, statement: types.CodeType) -> Staged | None:
        """For a save from before it, that may turn out to be wanted."""
        self.refuse_if_lost()
        staged = self._stager.gather(statement=statement)
        return staged if self._copy_if_there_is_room(staged) else None

    def stage_in_training(
        self,
        label: str,
        optimizer: Any,
        stack: Sequence[types.FrameType],
        earlier: Earlier | None,
        copy: Staged | None,
    ) -> None:
        """The front finds it by the mark, and has it written."""
        began = time.monotonic()
        self._await_writing()
        self._optimizers.adopt(optimizer, steps_of(optimizer))
        try:
            staged = copy or self._gather(stack, earlier)
            staged.training.step = steps_of(optimizer)
            is_copied = bool(copy) or self._copy_if_there_is_room(staged)
            # The copy may have waited for an abort, and then read what that left.
            if self._groups.nccl_was_aborted():
                return
            self._hold(label, staged)
            staged.stall = time.monotonic() - began
        except Exception as error:
            text = f"An automatic save failed, and training goes on: {error}"
            self._emit(Warned("UserWarning", text))
            return
        self._emit(Mark("staged", label))
        if not is_copied:  # so it is written from where it lies, a piece at a time
            try:
                self._await_writing(patience=12 * _UNCLAIMED_SECONDS)
            finally:
                self.drop(label)

    def _copy_if_there_is_room(self, staged: Staged) -> bool:
        needed = staged.pieces.live_size() * int(self._spec.environment["LOCAL_WORLD_SIZE"])
        if has_room := needed < free_bytes() * _SHARE_OF_FREE_MEMORY:
            staged.pieces.copy_to_host()
        staged.is_copied = has_room
        return has_room

    def _await_writing(self, patience: float = _UNCLAIMED_SECONDS) -> None:
        if writing := self._writing:
            waited = 0.0
            while not writing.dropped.wait(0.05) and (writing.claimed or waited < patience):
                waited += 0.05
            self.drop(writing.label)

    def _hold(self, label: str, staged: Staged) -> None:
        device = self._stager.device
        self._writing = imported("writing", device).Writing(label, staged, self._spec.rank, device)

    def writing(self, label: str) -> "Writing":
        if (writing := self._writing) is None or writing.label != label:
            raise SaveError("it had trained on before the other ranks came to the same step.")
        return writing

    def drop(self, label: str) -> None:
        """With no label, whichever it holds."""
        if (writing := self._writing) and label in ("", writing.label):
            self._writing = None
            writing.dropped.set()
