"""Files for the text that a cell has no room to show."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ddpkernel.output.transcript import Transcript
from ddpkernel.protocol.ranksets import name_ranks
from ddpkernel.render.tables import size_text

# So that a loop which prints for ever can't fill the disk.
MOST_BYTES_A_RANK = 1_000_000_000


class OverflowFiles:
    # They outlive the kernel, since a saved notebook names them.

    def __init__(self, count: int, limit: int) -> None:
        self._count, self.limit = count, limit
        self._directory: Path | None = None
        self._sizes: Counter[int] = Counter()
        self._problem = ""

    def save(self, rank: int, transcript: Transcript, final: bool = False) -> None:
        data = transcript.record.take_spill(final).encode()
        if self._sizes[rank] + len(data) > MOST_BYTES_A_RANK:
            self._problem = f"a file stops at {size_text(MOST_BYTES_A_RANK)}"
            data = data[: MOST_BYTES_A_RANK - self._sizes[rank]]
        if not data:
            return
        try:
            prefix = f"ddpkernel-output-cell{self._count}-"
            self._directory = self._directory or Path(tempfile.mkdtemp(prefix=prefix))
            with open(self._directory / f"rank-{rank}.txt", "ab") as file:
                self._sizes[rank] += file.write(data)
        except OSError as error:
            self._problem = str(error)

    def explain(self, transcripts: Mapping[int, Transcript]) -> str:
        """Saves the rest, and returns the line that stands in for what is left out."""
        for rank, transcript in transcripts.items():
            self.save(rank, transcript, final=True)
        text = f"[... A cell shows up to {size_text(self.limit)} of text."
        if ranks := sorted(self._sizes):
            name = f"rank-{ranks[0] if len(ranks) == 1 else '*'}.txt"
            text += f" All of it, for {name_ranks(ranks)}, is in {self._directory}/{name}"
        return (
            text
            + (f" Not all could be saved: {self._problem}." if self._problem else "")
            + " ...]\n"
        )
