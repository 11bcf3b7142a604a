"""The rank's process groups, each of which can be aborted and rebuilt behind the user's handle.

A handle is an ordinary ProcessGroup. Once it has been aborted, a second one does its
work, and the intercept redirects to that. So nothing that holds the handle has to be found.
"""

import gc
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ddpkernel.protocol import snapshots
from ddpkernel.protocol.errors import CollectiveDeadlock
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.repair import default_group_key, group_key
from ddpkernel.protocol.snapshots import Call, Channel
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.op_log import ChannelLog, OpLog, OpRecord
from ddpkernel.rank.collectives.rendezvous import PATIENCE, Rendezvous
from ddpkernel.rank.compat import c10d, cuda, gloo_sockets

_ABORT_SECONDS = 20.0
_DRAIN_SECONDS = 2.0
_CREATION = Call("new_group", "", 0)
COMMUNICATOR = "communicator"


class Group:
    def __init__(self, key: str, members: Ranks, arguments: dict[str, Any]) -> None:
        self.key, self.members, self.arguments = key, members, arguments
        self.backend = str(arguments["backend"])
        self.rank = members[arguments["group_rank"]]
        self.handle: Any = lambda: None  # a weak reference
        self.substitute: Any = None
        self.boxed_substitute: Any = None
        self.nccl: list[Any] = []
        self.loops: list[gloo_sockets.Loop] = []
        self.channel_logs: dict[object, ChannelLog] = {}
        self.connected: set[str] = set()  # what NCCL has made its connections for
        self.pairs: dict[Ranks, Any] = {}  # see nccl_connections.py
        # Between _start_ and _end_coalescing: each operation, and what is left to issue it.
        self.batch: list[tuple[OpRecord, Callable[[], object]]] | None = None
        self.aborted = self.faulted = self.discarded = self.disabled = False
        self.bypassed = False  # the user has called its backend directly, so its log is incomplete
        # Of another backend, we can tell only that an operation was issued.
        self.followed_to_the_end = all(
            p.endswith(("gloo", "nccl")) for p in self.backend.split(",")
        )

    def refusal(self) -> Exception:
        if self.discarded:
            remedy = (
                "One of its members died, or no longer holds it. Make it again, on all ranks, "
                "along with any DeviceMesh or model that uses it."
            )
        elif self.disabled:
            remedy = "One of its members has lost its process, its connection or its GPU."
        else:
            remedy = "It was aborted to release a rank, and has not been repaired yet."
        return CollectiveDeadlock(
            f"The group of {name_ranks(self.members)} can't be used. {remedy}"
        )


class Groups:
    def __init__(self, spec: RankSpec, op_log: OpLog, rendezvous: Rendezvous) -> None:
        self._spec, self._op_log, self._rendezvous = spec, op_log, rendezvous
        self.device = torch.device(spec.device)
        self.by_handle: dict[int, Group] = {}
        self._by_key: dict[str, Group] = {}
        self.inherited: set[int] = set()  # in a forked child, the ids of the rank's handles
        self.before_abort: list[Callable[[], None]] = []  # of NCCL
        os.register_at_fork(after_in_child=self._disown)
        c10d.hide_bound_devices()
        self.lock = threading.RLock()  # so that a late abort can't hit a rebuilt group

    def _disown(self) -> None:
        self._kept = [group.handle() for group in self.by_handle.values()]  # and so their ids
        self.inherited.update(self.by_handle)
        self.by_handle.clear()

    @property
    def default(self) -> Group | None:
        return self._by_key.get(default_group_key(self._spec.world_size))

    def live(self) -> list[Group]:
        groups = list(self._by_key.values())
        return [group for group in groups if group.handle() is not None]

    def members(self, key: str) -> Ranks:
        return self._by_key[key].members

    def members_of(self, handle: Any) -> Ranks:
        """Nothing, for a group that is not followed. None stands for the default one."""
        group = self.by_handle.get(id(handle or c10d.default_group()))
        return group.members if group else ()

    def named(self, key: str) -> Group | None:
        return self._by_key.get(key)

    def nccl_was_aborted(self) -> bool:
        return any(group.nccl and group.aborted for group in self.by_handle.copy().values())

    def fault(self, key: str) -> None:
        if group := self._by_key.get(key):
            group.faulted = True

    def describe(self) -> tuple[snapshots.GroupStatus, ...]:
        return tuple(
            snapshots.GroupStatus(g.key, g.members, g.backend, g.aborted, g.faulted, g.bypassed)
            for g in self.live()
        )

    def create(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """Stands in for torch's own function, which every new group passes through."""
        members = tuple(arguments["global_ranks_in_group"] or range(arguments["group_size"]))
        keys = (group_key(arguments["group_name"], members, n) for n in itertools.count())
        key = next(k for k in keys if k not in self._by_key and not self._op_log.logs_of(k))
        # With a device_id, torch would split groups off in a way that non-members must join.
        group = Group(key, members, {**arguments, "timeout": PATIENCE, "device_id": None})
        if key == default_group_key(self._spec.world_size):
            handle, store = self._connect(group)
        else:
            log = self._op_log.channel_log(Channel(key, members), on_nccl=False)
            origin = log.origin(_CREATION, frames.cell_frame(frames.main_frame()))
            entry = self._op_log.begin(log, origin, frames.in_user_thread())
            try:
                handle, store = self._connect(group)
            except RuntimeError as error:
                self._op_log.note_error(error)
                raise
            finally:
                self._op_log.finish(entry)
        identity = id(handle)
        group.handle = weakref.ref(handle, lambda _: self.by_handle.pop(identity, None))
        self.by_handle[identity] = self._by_key[key] = group
        return handle, store

    def _connect(self, group: Group) -> tuple[Any, Any]:
        arguments = {**group.arguments, "store": self._rendezvous.store(group.key, group.backend)}
        called_off = threading.Event()

        def connect() -> tuple[Any, Any]:
            cuda.prepare_thread(self.device)
            free = gloo_sockets.next_descriptors()
            with self._rendezvous.connecting(group.key):
                made, store = c10d.create_group(**arguments)
            if called_off.is_set():
                c10d.unlist(made)
                return made, store
            group.loops = gloo_sockets.new_loops(free) if "gloo" in group.backend else []
            group.nccl = c10d.nccl_backends_of(made)
            group.connected, group.pairs = set(), {}
            if not group.arguments["global_ranks_in_group"]:  # a subgroup may never be used
                self.make_communicator(group)
            return made, store

        self._rendezvous.meet(group.key, len(group.members))
        try:
            return self._rendezvous.run_abandonable(connect)
        except BaseException:
            called_off.set()
            c10d.unlist_name(arguments["group_name"])
            raise

    def make_communicator(self, group: Group) -> None:
        """NCCL does that on first use, in a wait that can't be aborted. All must be here by now."""
        cuda.prepare_thread(self.device)
        for backend in group.nccl:
            c10d.warm_up(backend, self.device)
        group.connected.add(COMMUNICATOR)

    def abort_waiting(self) -> None:
        """Cuts the groups on which the cell itself has something unfinished."""
        waits = self._op_log.has_unfinished
        self.abort(g for g in self.live() if g.bypassed or waits(g.key, foreground_only=True))
        self._wake_stranded()

    def _wake_stranded(self) -> bool:
        """Returns whether the aborted groups' threads are all free."""
        with self.lock:  # a buffer must not be woken twice, since the first time frees it
            aborted = [group for group in self.live() if group.aborted and group.loops]
            noticed = gloo_sockets.wake_stranded([loop for g in aborted for loop in g.loops])
        return noticed and not any(self._op_log.has_running(group.key) for group in aborted)

    def abort(self, groups: Iterable[Group]) -> None:
        with self.lock:
            chosen = [group for group in groups if not group.aborted]
            if any(group.nccl for group in chosen):
                chosen += [g for g in self.live() if g.nccl and not g.aborted and g not in chosen]
                for prepare in self.before_abort:
                    prepare()
            for group in chosen:
                group.aborted = True
                self._op_log.abandon(group.key)
            gloo_sockets.abort([loop for group in chosen for loop in group.loops])
            backends = [backend for group in chosen for backend in group.nccl]
            if backends and not cuda.abort_together(backends, self.device, _ABORT_SECONDS):
                raise RuntimeError(f"NCCL did not abort within {_ABORT_SECONDS:.0f} s")

    def repair(
        self, rebuild: Sequence[str], discard: Sequence[str], disable: Sequence[str]
    ) -> None:
        self.abort(
            self._by_key[key] for key in (*rebuild, *discard, *disable) if key in self._by_key
        )
        # A stranded thread would keep its tensors and the old backend for ever.
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not self._wake_stranded() and time.monotonic() < deadline:
            time.sleep(0.002)
        for key, one in self._by_key.items():
            one.disabled = key in disable
        for key in discard:
            self._op_log.forget(key)
            if group := self._by_key.pop(key, None):
                group.discarded = True
                self._discard_substitute(group)
        if any(self._by_key[key].nccl for key in rebuild if key in self._by_key):
            cuda.free_cache(self.device)  # NCCL allocates outside it, and memory may have run out
        for key in rebuild:
            if key in self._by_key:  # this rank is a member
                self._rebuild(self._by_key[key])

    def _rebuild(self, group: Group) -> None:
        self._discard_substitute(group)
        with c10d.set_aside(group.handle()) as rows:
            substitute, store = self._connect(group)
            c10d.unlist(substitute)
            rows["pg_map"] = (rows["pg_map"][0], store)
        self._op_log.forget(group.key)
        group.channel_logs, group.batch = {}, None
        group.substitute, group.boxed_substitute = substitute, substitute.boxed()
        group.aborted = group.faulted = group.bypassed = False

    def _discard_substitute(self, group: Group) -> None:
        # The box goes first: it would free the backend under the GIL, which gloo's threads need.
        group.boxed_substitute = None
        last_references = [group.substitute, *group.nccl, *group.pairs.values()]
        group.pairs = {}
        group.substitute, group.nccl, group.loops = None, [], []
        if any(reference is not None for reference in last_references):
            frames.start_service_thread("free", last_references.clear)

    def destroyed(self, group: Group) -> None:
        # Its count stays in the op log, since other ranks may not have destroyed theirs yet.
        self._by_key.pop(group.key, None)
        group.aborted = group.discarded = True
        self._discard_substitute(group)
        for log in self._op_log.logs_of(group.key):
            while len(log.entries) > 1:
                log.entries.popleft()

    def destroy_unreferenced(self) -> None:
        """Frees the subgroups that nothing but torch's own tables holds."""
        idle = [
            group
            for group in self.live()
            if group.arguments["global_ranks_in_group"]
            and not self._op_log.has_unfinished(group.key, foreground_only=False)
        ]
        rows = [c10d.unlist(group.handle()) for group in idle]
        if idle:
            gc.collect()
        for group, its_rows in zip(idle, rows, strict=True):
            if (handle := group.handle()) is not None:
                c10d.relist(handle, its_rows)
            else:
                cuda.abort_together(group.nccl, self.device, _ABORT_SECONDS)
                self.destroyed(group)
