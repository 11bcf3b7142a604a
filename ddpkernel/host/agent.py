"""The host agent's loop. When it loses the kernel, it ends everything below it."""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import psutil
import zmq

from ddpkernel.compat import curve
from ddpkernel.host import reaping
from ddpkernel.host.memory import free_bytes, resident
from ddpkernel.host.probes import Probes
from ddpkernel.host.ranks import RankProcess, memory_file, read_available
from ddpkernel.host.reachability import ReachabilityCheck
from ddpkernel.host.zygote import Zygote, ZygoteGone, spawn_rank
from ddpkernel.protocol import hosts
from ddpkernel.protocol.environment import Changes
from ddpkernel.protocol.network import LOOPBACK
from ddpkernel.protocol.placement import MAX_RANKS_PER_HOST, Inventory
from ddpkernel.workdir import WorkingDirectory

_BUFFER_BYTES = 1 << 17
_BURST = 8
_LOOK_MILLISECONDS = 20


Greet = Callable[[bytes], tuple[hosts.Bootstrap, hosts.Hello]]


def client(server_key: str, identity: bytes, **options: int) -> Any:
    options = {**hosts.KEEPALIVE, **options}
    return curve.client(zmq.Context.instance(), server_key, identity=identity, **options)


class Agent:
    def __init__(self, greet: Greet, zygote: Zygote) -> None:
        self._zygote = zygote
        self._imported = False  # until then a reset would block, and leave the lifeline unwatched
        self._inventory: Inventory | None = None
        self._ranks: dict[str, RankProcess] = {}
        self._by_descriptor: dict[int, RankProcess] = {}
        self._outputs = select.epoll()
        self._outbox: deque[bytes] = deque()
        self._burst = 0
        self._awake: set[RankProcess] = set()  # they print without waking us
        self._next_look = 0.0
        self._shared = _shared_files()
        self._directory = WorkingDirectory()
        self._probes, self._reachability = Probes(), ReachabilityCheck()
        identity = uuid.uuid4().hex.encode()
        bootstrap, hello = greet(identity)
        # Small buffers: a flood then slows the ranks that cause it, and delays no interrupt.
        self._link = client(bootstrap.server_key, identity, sndhwm=2, sndbuf=_BUFFER_BYTES)
        self._link.connect(f"tcp://{hello.front}:{bootstrap.link_port}")
        self._report(msgspec.structs.replace(hello, key=bootstrap.server_key))
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._is_evicted = False
        if hello.versions and "SLURM_STEP_ID" in os.environ:  # srun started us
            signal.signal(signal.SIGTERM, self._evict)

    def _evict(self, *_: object) -> None:
        self._is_evicted = True

    def run(self, lifeline: int | None) -> None:
        poller = zmq.Poller()
        probes = self._probes.outputs.fileno()
        for descriptor in {lifeline, self._signals, self._zygote.socket.fileno(), probes} - {None}:
            poller.register(descriptor, zmq.POLLIN)
        while True:
            self._flush()
            listening = zmq.POLLIN if self._imported else 0
            poller.register(self._link, listening | (zmq.POLLOUT if self._outbox else 0))
            poller.register(self._outputs.fileno(), 0 if self._outbox else zmq.POLLIN)
            waited_from = time.monotonic()
            looking = self._awake and not self._outbox
            ready = dict(poller.poll(_LOOK_MILLISECONDS if looking else None))
            self._burst = self._burst + 1 if time.monotonic() - waited_from < 0.001 else 0
            if lifeline is not None and lifeline in ready and not os.read(lifeline, 4096):
                return
            if not self._imported and self._zygote.socket.fileno() in ready:
                poller.unregister(self._zygote.socket.fileno())
                self._imported = True
            if ready.get(self._link, 0) & zmq.POLLIN:
                self._obey(msgspec.msgpack.decode(self._link.recv(), type=hosts.Command))
            if self._outputs.fileno() in ready:
                self._forward_output()
            if looking and time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + _LOOK_MILLISECONDS / 1000
                for rank in list(self._awake):
                    self._collect(rank)
            for report in self._probes.read() if probes in ready else ():
                self._report(report)
            if self._signals in ready:
                if signal.SIGTERM in read_available(self._signals):
                    self._report(hosts.Evicted())
                self._bury()

    @property
    def rank_pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks.values()]

    def _report(self, report: hosts.Report) -> None:
        self._outbox.append(msgspec.msgpack.encode(report))

    def _flush(self) -> None:
        with contextlib.suppress(zmq.Again):
            while self._outbox:
                self._link.send(self._outbox[0], zmq.NOBLOCK)
                self._outbox.popleft()

    def _obey(self, command: hosts.Command) -> None:
        if isinstance(command, hosts.Launch):
            self._launch(command)
        elif isinstance(command, hosts.Inspect):
            self._inspect(command)
        elif isinstance(command, hosts.Reset):
            self._reset(command)
        elif isinstance(command, hosts.Quit):
            sys.exit(1)
        elif isinstance(command, hosts.Measure):
            self._report(hosts.Measured({u: resident(r.pid) for u, r in self._ranks.items()}))
        elif isinstance(command, hosts.FindFile):
            self._report(hosts.FoundFile(os.path.exists(command.path)))
        elif isinstance(command, hosts.CheckReachability):
            self._report(hosts.Reachability(self._reachability.attempt(command.addresses)))
        elif isinstance(command, hosts.StopProbe):
            self._probes.stop(command.name)
        elif isinstance(command, hosts.StartProbe):
            if rank := self._ranks.get(command.uid):
                self._probes.start(command.name, rank.pid, command.probe)
            else:
                self._report(hosts.Probed(command.name, b""))
        elif rank := self._ranks.get(command.uid):
            reaping.send_signal(rank.pid, command.number, group=command.children)

    def _reset(self, command: hosts.Reset) -> None:
        reaping.end_descendants(self.rank_pids, spare=[self._zygote.pid])
        for rank in list(self._ranks.values()):
            self._forget(rank)
        for descriptor in self._shared:
            os.close(descriptor)
        self._shared = _shared_files()
        self._directory.restore()
        if self._inventory and not psutil.pid_exists(self._zygote.pid):
            self._replace_zygote(self._zygote.changes)
        try:
            self._inventory = self._inventory or self._zygote.read_inventory()
            with _listen(command.address, command.port) as listener:
                self._zygote.fork_store(listener)
                port = listener.getsockname()[1]
        except ZygoteGone as gone:
            self._report(hosts.Broken(str(gone)))
            return
        inventory = msgspec.structs.replace(self._inventory, free_bytes=free_bytes())
        self._report(hosts.Ready(inventory, port))

    def _replace_zygote(self, changes: Changes) -> None:
        self._zygote.end()
        self._zygote = Zygote(changes)

    def _inspect(self, command: hosts.Inspect) -> None:
        self._directory.restore()
        if command.changes != self._zygote.changes:
            self._replace_zygote(command.changes)
        try:
            inventory = self._zygote.read_inventory()
        except ZygoteGone as gone:  # the ranks that run now must not be lost for that
            self._report(hosts.Inspected(Inventory(), str(gone) or "it ended without a word"))
            self._replace_zygote({})
        else:
            self._report(
                hosts.Inspected(msgspec.structs.replace(inventory, free_bytes=free_bytes()))
            )

    def _launch(self, command: hosts.Launch) -> None:
        directory, notice = self._directory.restore()
        spec = msgspec.structs.replace(command.spec, directory=directory, notice=notice)
        if command.changes != self._zygote.changes:
            self._replace_zygote(command.changes)
        environment = self._zygote.environment
        # A lone rank keeps torch's own thread count, as under torchrun. The zygote has just one.
        spawn = command.spawn or (spec.alone and "OMP_NUM_THREADS" not in environment)
        try:
            rank = RankProcess(spec.uid, self._shared)
            if not spawn:
                with contextlib.suppress(ZygoteGone):
                    rank.pid = self._zygote.fork_rank(spec, rank.far_ends)
            rank.pid = rank.pid or spawn_rank(spec, rank.far_ends, environment)
        except OSError as error:
            self._report(hosts.Emitted(spec.uid, b"", b"", f"{error}\n".encode()))
            self._report(hosts.Exited(spec.uid, 1))
            return
        self._ranks[rank.uid] = rank
        for descriptor in rank.watched:
            self._by_descriptor[descriptor] = rank
            self._outputs.register(descriptor, select.EPOLLIN)
        self._report(hosts.Started(rank.uid, rank.pid))

    def _forward_output(self) -> None:
        ranks = {self._by_descriptor[descriptor] for descriptor, _ in self._outputs.poll(0)}
        waiting = [self._collect(rank) for rank in ranks]
        if self._burst > _BURST and not any(waiting):
            # Let a stream of small writes pile up, so that it travels in few messages.
            self._flush()
            time.sleep(0.002)

    def _collect(self, rank: RankProcess) -> bool:
        emitted, waiting = rank.collect()
        (self._awake.add if rank.awake else self._awake.discard)(rank)
        if emitted:
            self._report(emitted)
        return waiting

    def _bury(self) -> None:
        by_pid = {rank.pid: rank for rank in self._ranks.values()}
        for pid, status in reaping.reap():
            if rank := by_pid.get(pid):
                if self._is_evicted:  # Slurm has signalled the ranks too, so the cause is the job's
                    sys.exit(1)
                reaping.send_signal(pid, signal.SIGKILL, group=True)  # its DataLoader workers
                self._collect(rank)
                self._report(rank.obituary(status))
                self._forget(rank)

    def _forget(self, rank: RankProcess) -> None:
        for descriptor in rank.watched:
            self._outputs.unregister(descriptor)
            del self._by_descriptor[descriptor]
        del self._ranks[rank.uid]
        self._awake.discard(rank)
        rank.close()


def _shared_files() -> list[int]:
    """The store, the claims and the board, as in protocol.hosts.Descriptors."""
    store, claims, board = memory_file(), memory_file(), memory_file()
    os.ftruncate(claims, hosts.CLAIMS_BYTES)
    os.ftruncate(board, hosts.BOARD_ROW_BYTES * MAX_RANKS_PER_HOST)  # only what is used takes room
    return [store, claims, board]


def _listen(address: str, port: int) -> socket.socket:
    with contextlib.suppress(OSError):
        return socket.create_server((address, port), backlog=1024)
    return socket.create_server((address, 0), backlog=1024)


def serve(greet: Greet, lifeline: int | None) -> None:
    reaping.adopt_orphans()
    zygote = Zygote({})
    # Each rank takes a dozen descriptors here.
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 16), hard_limit))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    agent = None
    try:
        agent = Agent(greet, zygote)
        agent.run(lifeline)
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        reaping.end_descendants(agent.rank_pids if agent else ())


def main() -> None:
    # On the kernel's own machine. Its input brings the bootstrap, and then is its lifeline.

    def greet(identity: bytes) -> tuple[hosts.Bootstrap, hosts.Hello]:
        bootstrap = msgspec.json.decode(sys.stdin.buffer.readline(), type=hosts.Bootstrap)
        return bootstrap, hosts.Hello(socket.gethostname(), LOOPBACK, LOOPBACK)

    serve(greet, lifeline=0)
