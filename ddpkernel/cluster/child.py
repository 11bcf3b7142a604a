"""A helper process of the front."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence


class Child:
    # It ends when its input closes, as that does however the kernel ends.

    def __init__(self, command: Sequence[str], environment: dict[str, str] | None = None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        lifeline, writer = os.pipe()
        self._lifeline = open(writer, "wb", buffering=0)  # noqa: SIM115
        self._stdout, far_end = os.pipe()
        # Its own session, or Jupyter's SIGKILL would take it before it could clean up.
        self._process = subprocess.Popen(
            command,
            stdin=lifeline,
            stdout=far_end,
            stderr=self._stderr,
            env=environment,
            start_new_session=True,
        )
        os.close(lifeline)
        os.close(far_end)

    def send_line(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):  # watch will report it
            self._lifeline.write(line + b"\n")

    async def watch(self, on_line: Callable[[bytes], None]) -> str:
        """Returns its stderr once it has ended."""
        reader = asyncio.StreamReader(limit=1 << 24)
        protocol = asyncio.StreamReaderProtocol(reader)
        with open(self._stdout, "rb", buffering=0) as pipe:
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: protocol, pipe
            )
            with contextlib.closing(transport):
                async for line in reader:
                    on_line(line)
        self._stderr.seek(0)
        return self._stderr.read()[-4000:].decode(errors="replace").strip()

    def release(self) -> None:
        self._lifeline.close()

    def wait(self) -> None:
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # what it left, if it was killed
