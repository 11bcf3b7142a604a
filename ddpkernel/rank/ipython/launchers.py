"""Launchers in a cell, such as mp.spawn. Where they ask for N processes, our N ranks are those."""

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.compat import c10d, trainers
from ddpkernel.rank.environment import Environment, restored_afterwards


class _Finished:
    """What start_processes returns with join=False."""

    processes = ()

    def join(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


class Launchers:
    def __init__(self, spec: RankSpec, rendezvous: Rendezvous, environment: Environment) -> None:
        self._spec, self._rendezvous, self._environment = spec, rendezvous, environment
        self._request: Execute | None = None
        self._pid, self._launches = os.getpid(), 0
        self._launching = False
        self._inherited: list[Any] = []
        self._for_children = False
        self._gate: tuple[int, int] | None = None  # a pipe, which closes to let children begin
        os.register_at_fork(after_in_child=self._in_child)
        stand_ins = {
            "start_processes": self._start_processes,
            "launch_agent": self._launch_agent,
            "notebook_launcher": self._notebook_launcher,
            "_MultiProcessingLauncher.launch": self._lightning,
        }
        for target in patches.PATCHES:
            if ours := stand_ins.get(target.partition(":")[2]):
                patches.wrap_on_import(target, functools.partial(self._standing_in, ours))

    def begin(self, request: Execute) -> None:
        self._request, self._launches = request, 0

    def _standing_in(self, ours: Callable[[Any, dict[str, Any]], Any], real: Any) -> Any:
        signature = inspect.signature(real)

        @functools.wraps(real)
        def launcher(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() != self._pid:
                return real(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if self._for_children:  # one launcher calls another
                only_starts = not bound.arguments.get("join", True)
                with self._children_held() if only_starts else contextlib.nullcontext():
                    return real(*args, **kwargs)
            return ours(lambda: real(*bound.args, **bound.kwargs), bound.arguments)

        return launcher

    def _is_plain(self, count: int | None) -> bool:
        """Whether to launch as a plain kernel would: where not all ranks are here to do it."""
        request, size = self._request, self._spec.world_size
        if request is None or request.ranks or self._launching or frames.in_user_thread():
            return True
        callers = (f for f in frames.walk(sys._getframe()) if f.f_code.co_filename == request.file)
        return any(f.f_lineno in request.chosen_lines for f in callers) or size == 1 != count

    def _require(self, name: str, count: int) -> None:
        if count != self._spec.world_size:
            raise UsageError(f"{self._mismatch(name, count)}, or launch under `%%rank 0`.")

    def _mismatch(self, name: str, count: int) -> str:
        return (
            f"{name} asks for {count} process(es), and there are {self._spec.world_size} ranks. To "
            f"run it on the ranks, begin the notebook with `%ddp start -n {count}`"
        )

    @contextlib.contextmanager
    def _on_this_rank(self) -> Iterator[None]:
        """The function begins with no group, as in a new process. All ranks end together."""
        group, self._launching = c10d.default_group(), True
        c10d.set_default_group(None)
        try:
            with restored_afterwards():
                yield
        finally:
            self._launching = False
            c10d.set_default_group(group)
        if group is not None:
            dist.barrier()

    @contextlib.contextmanager
    def _with_children(self) -> Iterator[None]:
        self._for_children = True
        try:
            with restored_afterwards(), self._environment.as_in_a_terminal():
                yield
        finally:
            self._for_children = False

    @contextlib.contextmanager
    def _children_held(self) -> Iterator[None]:
        """Children that are forked meanwhile wait until the end."""
        # The agent's store looks up each child that connects, under a lock of libc's. A child
        # that is forked just then has that lock held for ever, and hangs as it connects.
        gate = self._gate = os.pipe()
        try:
            yield
        finally:
            self._gate = None
            for end in gate:
                os.close(end)

    def _in_child(self) -> None:
        if self._gate is not None:
            (reading, writing), self._gate = self._gate, None
            os.close(writing)
            os.read(reading, 1)
            os.close(reading)
        # A DataLoader's worker keeps the group, as under torchrun, to ask it for its rank.
        if self._for_children:
            self._inherited = c10d.unlist_all()  # freeing them would wait for threads that it lacks

    def _start_method(self, asked: str) -> str:
        # A rank has started its GPU, after which a fork can't use one.
        return asked if self._spec.device == "cpu" or asked != "fork" else "spawn"

    def _start_processes(self, launch: Any, given: dict[str, Any]) -> Any:
        count, function = given["nprocs"], given["fn"]
        if self._is_plain(count):
            with self._with_children():
                given["start_method"] = self._start_method(given["start_method"])
                return launch()
        if str(getattr(function, "__module__", "")).startswith("ignite."):
            self._require("ignite's spawn", count)
        if count == self._spec.world_size:
            with self._on_this_rank():
                function(self._spec.rank, *given["args"])
            return None if given["join"] else _Finished()
        advice = f"{self._mismatch('mp.spawn', count)}. Each rank now launches its own, in turn."
        caller = frames.cell_frame(sys._getframe()) or sys._getframe()
        warnings.warn_explicit(advice, UserWarning, caller.f_code.co_filename, caller.f_lineno)
        with self._in_turn(), self._with_children():
            return launch()

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        # Or two ranks' children would meet at one port.
        assert self._request is not None
        self._launches += 1
        rendezvous, host = self._rendezvous, self._spec.environment["GROUP_RANK"]
        store = rendezvous.store(f"launch/{self._request.token}/{host}/{self._launches}")
        ahead = store.add("arrived", 1) - 1
        rendezvous.wait_until(lambda: store.add("left", 0) >= ahead)
        try:
            yield
        finally:
            store.add("left", 1)

    def _launch_agent(self, launch: Any, given: dict[str, Any]) -> Any:
        config, function = given["config"], given["entrypoint"]
        count = config.nproc_per_node * config.max_nodes
        if self._is_plain(count) or not callable(function):
            with self._with_children():
                config.start_method = self._start_method(config.start_method)
                return launch()
        self._require("elastic_launch", count)
        with self._on_this_rank():
            result = function(*given["args"])
        results: list[Any] = [None] * count
        dist.all_gather_object(results, result)
        return dict(enumerate(results))

    def _notebook_launcher(self, launch: Any, given: dict[str, Any]) -> None:
        count = given["num_processes"]
        count = self._spec.world_size if count is None else count * given.get("num_nodes", 1)
        if self._is_plain(count):
            with self._environment.as_in_a_terminal():
                return launch()  # type: ignore[no-any-return]
        self._require("notebook_launcher", count)
        before = [(state, dict(state)) for state in trainers.accelerates_states()]
        try:
            for state, _ in before:  # as in new processes, where accelerate then makes the group
                state.clear()
            with self._on_this_rank():
                os.environ["ACCELERATE_MIXED_PRECISION"] = str(given["mixed_precision"]).lower()
                given["function"](*given["args"])
        finally:  # as if its processes had ended, so that the next launch can choose afresh
            for state, values in before:
                state.clear()
                state.update(values)
        return None

    def _lightning(self, launch: Any, given: dict[str, Any]) -> Any:
        strategy = given["self"]._strategy
        count = strategy.num_processes * getattr(strategy, "num_nodes", 1)
        if self._is_plain(count):
            # It has taken our variables for torchrun's.
            package = type(strategy.cluster_environment).__module__.partition(".environments.")[0]
            with self._with_children():
                strategy.cluster_environment = sys.modules[
                    f"{package}.environments"
                ].LightningEnvironment()
                given["self"]._start_method = self._start_method(given["self"]._start_method)
                return launch()
        self._require(f"Lightning's devices={strategy.num_processes}", count)
        with self._on_this_rank():
            return given["function"](*given["args"], **given["kwargs"])
