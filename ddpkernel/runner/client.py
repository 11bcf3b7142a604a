"""Executes one notebook on a kernel of its own, with no server."""

import ast
import asyncio
import atexit
import contextlib
import json
import os
import queue
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbclient import NotebookClient
from traitlets.config import Config

from ddpkernel.compat.clients import OwnKernelManager, encryption
from ddpkernel.ports import Reservations
from ddpkernel.protocol.network import LOOPBACK

_STACKS_SECONDS = 120


class Client:
    def __init__(
        self,
        notebook: Any,
        forced: Sequence[str],
        timeout: float | None,
        on_cell: Callable[[int], None],
        sample_weights: bool = False,
    ) -> None:
        self._sample_weights = sample_weights
        self.weights: dict[int, Any] = {}  # after each cell
        self._notebook, self._timeout, self._on_cell = notebook, timeout, on_cell
        self._forced = [f"--force={flag}" for flag in forced]
        self.index = 0  # of the cell that ran last
        self.replies: dict[int, dict[str, Any]] = {}  # what the kernel said of each cell
        self.stacks: str | None = None  # set if a cell ran out of time
        self._watching: asyncio.Future[None] | None = None

    def execute(self, path: Path) -> None:
        """Fills in the notebook's outputs, and raises as nbclient does."""
        with Reservations() as reservations:
            self._client = self._make_client(reservations.hold_for_a_kernel(LOOPBACK))
            try:
                environment = {**os.environ, "JPY_SESSION_NAME": os.fspath(path)}
                self._client.execute(
                    cwd=os.fspath(path.parent), env=environment, stdout=subprocess.DEVNULL
                )
            finally:
                # If the kernel never started, nbclient would clean up again, and fail.
                atexit.unregister(self._client._cleanup_kernel)

    def _make_client(self, ports: dict[str, object]) -> NotebookClient:
        return NotebookClient(
            self._notebook,
            config=Config(KernelManager={**encryption(), **ports}),
            kernel_manager_class=OwnKernelManager,
            kernel_name=self._notebook.metadata.get("kernelspec", {}).get("name") or "ddpkernel",
            extra_arguments=self._forced,
            record_timing=False,
            iopub_timeout=60,
            raise_on_iopub_timeout=True,
            on_cell_execute=self._started,
            on_cell_executed=self._ended,
        )

    def _started(self, cell_index: int, **_: Any) -> None:
        self.index = cell_index
        self._on_cell(cell_index)
        if self._timeout:
            self._watching = asyncio.ensure_future(self._expire(self._timeout))

    async def _ended(self, cell_index: int, execute_reply: dict[str, Any], **_: Any) -> None:
        self.replies[cell_index] = execute_reply["metadata"].get("ddpkernel", {})
        if self._watching:
            self._watching.cancel()
        if self._sample_weights and self.replies[cell_index].get("world_size"):
            channels: Any = self._client.kc
            expressions = {"weights": "get_ipython().kernel.weights_sample()"}
            reply = await channels.execute(
                "", silent=True, user_expressions=expressions, reply=True
            )
            if text := reply["content"].get("user_expressions", {}).get("weights", {}).get("data"):
                self.weights[cell_index] = json.loads(ast.literal_eval(text["text/plain"]))

    async def _expire(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        channels: Any = self._client.kc
        manager: Any = self._client.km
        stacks = "The kernel did not say where its ranks were."
        channels.control_channel.send(channels.session.msg("ddp_stacks_request", {}))
        with contextlib.suppress(queue.Empty):
            stacks = (await channels.get_control_msg(timeout=_STACKS_SECONDS))["content"]["text"]
        self.stacks = stacks
        await manager.provisioner.kill()  # its agent then ends the ranks
