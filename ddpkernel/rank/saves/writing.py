"""One save on its way to the disk. It works on a thread, since the control thread must not wait."""

import pathlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import torch

from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.saves import FinishSave, Polled, rank_file
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.frames import start_service_thread
from ddpkernel.rank.saves import checkpoint, storage
from ddpkernel.rank.saves.staging import Staged


class Writing:
    def __init__(self, label: str, staged: Staged, rank: int, device: torch.device) -> None:
        self.label, self._staged, self._rank, self._device = label, staged, rank, device
        self.claimed = False  # by the front, which will see it through
        self.dropped = threading.Event()
        self._outcome: Future[Polled] = Future()

    def take_inventory(self, directory: str) -> None:
        self.claimed, self._directory = True, pathlib.Path(directory)
        self._start(lambda: Polled(True, self._staged.inventory()))

    def write(self, names: Iterable[str]) -> None:
        def write() -> Polled:
            pieces = {piece.name: piece for piece in self._staged.pieces.all}
            locations = storage.write(self._directory, (pieces[n] for n in names), self._check)
            with open(self._directory / rank_file(self._rank), "wb") as file:
                torch.save(self._staged.own, file)
            self._check()  # or training may have gone on, and changed what was not copied
            return Polled(True, locations=locations)

        self._start(write)

    def finish(self, request: FinishSave) -> None:
        def finish() -> Polled:
            checkpoint.write_metadata(self._directory, request.items, request.locations)
            return Polled(True)

        self._start(finish)

    def poll(self) -> Polled:
        return self._outcome.result() if self._outcome.done() else Polled(False)

    def _check(self) -> None:
        if self.dropped.is_set():
            raise SaveError("the save was called off.")

    def _start(self, work: Callable[[], Polled]) -> None:
        outcome = self._outcome = Future()

        def run() -> None:
            try:
                cuda.prepare_thread(self._device)
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(_plainest(error))

        start_service_thread("save", run)


def _plainest(error: BaseException) -> BaseException:
    """Torch answers a full disk with an error of its own, about positions in a zip file."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return SaveError(f"{cause.strerror or cause}.") if cause else error
