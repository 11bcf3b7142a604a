"""Lets code that sets up and tears down its own process group run in a cell, again and again."""

import functools
import inspect
import os
import warnings
from typing import Any

import torch.distributed as dist

from ddpkernel.protocol.errors import NO_COLLECTIVES_IN_A_SUBSHELL, UsageError
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.compat import c10d
from ddpkernel.rank.compat.c10d import untraced

_real_init = dist.init_process_group
_real_destroy = dist.destroy_process_group


class DefaultGroup:
    """The default group is only a pointer here: destroying it clears that, and nothing else."""

    def __init__(self, spec: RankSpec, groups: Groups) -> None:
        self._spec, self._groups = spec, groups
        self._pid = os.getpid()
        self._inherited: list[Any] = []
        self._stand_in("init_process_group", self._init)
        self._stand_in("destroy_process_group", self._destroy)
        self._stand_in("_new_process_group_helper", self._create)
        port = spec.environment["MASTER_PORT"]
        patches.wrap(
            "torch.distributed.rendezvous:_torchelastic_use_agent_store",
            # A forked child may have an agent of its own, such as notebook_launcher's.
            lambda real: (
                lambda: (
                    os.environ.get("MASTER_PORT") == port or (os.getpid() != self._pid and real())
                )
            ),
        )
        # The device is chosen already, and passing device_id would change nothing.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    def join(self) -> None:
        """Makes the kernel's own group, with ranks that are new or are rebuilding theirs."""
        c10d.set_groups_named(0)
        self._new_default(self._spec.backend)

    def restore(self) -> None:
        """Before each cell."""
        current = c10d.default_group()
        group = self._groups.by_handle.get(id(current))
        if (current is None or (group and group.discarded)) and self._groups.default:
            c10d.set_default_group(self._groups.default.handle())

    def _stand_in(self, name: str, ours: Any) -> None:
        target = f"torch.distributed.distributed_c10d:{name}"
        real = patches.original(target)
        signature = inspect.signature(real)

        @functools.wraps(real)
        @untraced
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if frames.in_subshell():
                raise UsageError(NO_COLLECTIVES_IN_A_SUBSHELL)
            if os.getpid() == self._pid:
                return ours(dict(signature.bind(*args, **kwargs).arguments))
            if real is _real_init and not self._inherited:
                # A forked child wants its own. Freeing ours would wait for threads it lacks.
                self._inherited = c10d.unlist_all()
            return real(*args, **kwargs)

        patches.wrap(target, lambda _: stand_in, also_under="torch.distributed")

    def _init(self, arguments: dict[str, Any]) -> None:
        backend = self._usable(arguments.get("backend"))
        if not self._is_followed(backend):
            c10d.set_default_group(None)
            _real_init(**arguments)
            return
        spec = self._spec
        rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)
        if rank not in (-1, spec.rank) or size not in (-1, spec.world_size):
            raise UsageError(
                f"init_process_group was given rank={rank} and world_size={size}, but this is "
                f"rank {spec.rank} of {spec.world_size}. Pass the kernel's own `rank` and "
                "`world_size`"
                + ("." if size in (-1, spec.world_size) else f", or run `%ddp restart -n {size}`.")
            )
        for group in self._groups.live():
            if group.backend == backend and not group.arguments["global_ranks_in_group"]:
                c10d.set_default_group(group.handle())
                return
        self._new_default(backend, arguments.get("pg_options"))

    def _new_default(self, backend: str, options: Any = None) -> None:
        spec, previous = self._spec, c10d.default_group()
        c10d.set_default_group(None)
        try:
            # The store is a placeholder: Groups.create brings its own.
            store = dist.HashStore()
            _real_init(
                backend, store=store, rank=spec.rank, world_size=spec.world_size, pg_options=options
            )
        except BaseException:
            c10d.set_default_group(previous)
            raise

    def _destroy(self, arguments: dict[str, Any]) -> None:
        current = c10d.default_group()
        handle = arguments.get("group") or current
        if handle is None or handle is not current:
            group = self._groups.by_handle.get(id(handle))
            if group is None or group.arguments["global_ranks_in_group"]:
                _real_destroy(handle)
                if group is not None:
                    self._groups.destroyed(group)
            return
        c10d.set_default_group(None)
        if id(current) not in self._groups.by_handle:
            c10d.unlist(current)
        self._groups.destroy_unreferenced()

    def _create(self, arguments: dict[str, Any]) -> Any:
        backend = self._usable(arguments["backend"])
        if backend != str(arguments["backend"]):
            arguments.update(backend=dist.Backend(backend), backend_options=None)
        members = arguments["global_ranks_in_group"]
        followed = self._is_followed(backend) and arguments["group_rank"] is not None
        if followed and (not members or self._spec.rank in members):
            return self._groups.create(arguments)
        return c10d.create_group(**arguments)

    def _usable(self, backend: str | None) -> str:
        name = str(backend or "undefined").lower()
        if name == "undefined":
            return self._spec.backend
        if "nccl" in name and self._spec.no_nccl:
            own = self._spec.backend
            warnings.warn(f"Using {own} instead of {name}: {self._spec.no_nccl}.", stacklevel=4)
            return own
        return name

    def _is_followed(self, backend: str) -> bool:
        known = ("gloo", "nccl", self._spec.backend)
        return all(part.rpartition(":")[2] in known for part in backend.split(","))
