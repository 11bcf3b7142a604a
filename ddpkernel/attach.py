"""`ddpkernel stacks` and `status`: finds a running kernel, and asks it on its control channel."""

import contextlib
import os
import queue

import psutil
from jupyter_client.blocking.client import BlockingKernelClient

from ddpkernel.protocol.errors import UsageError

_PATIENCE_SECONDS = 300


def _running_kernels() -> list[tuple[int, str]]:
    """This user's kernels, newest first, as pid and connection file."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ValueError, IndexError):
            words = process.cmdline()
            at = words.index("ddpkernel")
            if words[at + 1] == "kernel" and process.uids().real == os.getuid():
                file = os.path.join(process.cwd(), words[words.index("-f", at) + 1])
                found.append((process.create_time(), process.pid, file))
    return [(pid, file) for _, pid, file in sorted(found, reverse=True)]


def _find(wanted: str | None) -> str:
    kernels = _running_kernels()
    if not kernels:
        raise UsageError("No ddpkernel kernel of yours is running on this machine.")
    if wanted is None:
        return kernels[0][1]
    name = os.path.basename(wanted)
    matches = [file for pid, file in kernels if wanted == str(pid)]
    matches = matches or [file for _, file in kernels if name in os.path.basename(file)]
    if len(matches) != 1:
        listing = "".join(f"\n  pid {pid}: {file}" for pid, file in kernels)
        raise UsageError(f"{wanted!r} matches {len(matches)} of the running kernels:{listing}")
    return matches[0]


def ask(kernel: str | None, about: str, **content: bool) -> str:
    client, file = BlockingKernelClient(), _find(kernel)
    try:
        client.load_connection_file(file)
    except (OSError, ValueError) as error:
        raise UsageError(f"The kernel's connection file can't be read: {error}") from None
    client.start_channels(shell=False, iopub=False, stdin=False, hb=False)
    try:
        client.control_channel.send(client.session.msg(f"ddp_{about}_request", content))
        return str(client.get_control_msg(timeout=_PATIENCE_SECONDS)["content"]["text"])
    except queue.Empty:
        raise UsageError(f"The kernel of {file} did not answer.") from None
    finally:
        client.stop_channels()
