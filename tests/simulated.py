"""Thousands of ranks without processes, through the merger, the diagnosis and the renderers."""

import msgspec

from ddpkernel.analysis.compare_report import report as compare_report
from ddpkernel.analysis.comparison import find_suspects
from ddpkernel.analysis.profile_report import profile_bundle
from ddpkernel.output.cell import CellOutput
from ddpkernel.output.displays import Displays
from ddpkernel.protocol.events import Display, Warned, Write, pack
from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.insights import Gap, Leaf, Profile
from ddpkernel.protocol.snapshots import (
    Call,
    Channel,
    ChannelSummary,
    GroupStatus,
    Op,
    Site,
    Snapshot,
    as_listed,
    as_range,
    with_members,
)
from ddpkernel.protocol.stacks import Frame, Thread
from ddpkernel.protocol.store import Query, Table
from ddpkernel.protocol.verdicts import Activity
from ddpkernel.rank.collectives.polled_store import PolledStore
from ddpkernel.rank.collectives.remote_store import RemoteStore
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.render.report import report
from ddpkernel.render.sources import Sources
from ddpkernel.render.stacks import stack_tree

SITE = Site("cell.py", 1)
SOURCES = Sources()
SOURCES.add(SITE.file, 1, "step()")
SUM = Call("all_reduce", "float32[8], SUM", 1)


def merging(size):
    cell = CellOutput("cell", 1, 1_000_000, True, Displays())
    cell.begin(tuple(range(size)))
    for rank in range(size):
        lines = [f"epoch {n}\n" if n % 2 else f"loss {rank}.{n}\n" for n in range(10)]
        result = Display("execute_result", {"text/plain": str(rank)})
        cell.add(rank, [*(Write("stdout", line) for line in lines), Warned("W", "w"), result], 0)
    cell.end(lambda: "[...]")
    contents = [message.content for message in cell.finish()]
    return "".join(c.get("text") or c.get("data", {}).get("text/plain", "") for c in contents)


def _sent(size, op_of):
    """Each rank's snapshot, as it travels."""
    members = tuple(range(size))
    for op in map(op_of, members):
        summaries = (ChannelSummary(Channel("0", members), (op,)),) if op else ()
        snapshot = Snapshot(1, summaries, (GroupStatus("0", members, "gloo"),))
        yield pack(with_members(snapshot, as_range))


def _world(size, op_of):
    received = (msgspec.json.decode(data, type=Snapshot) for data in _sent(size, op_of))
    return {rank: with_members(snapshot, as_listed) for rank, snapshot in enumerate(received)}


def bytes_of_a_look(size):
    return sum(map(len, _sent(size, lambda rank: _waiting())))


def queries_of_a_repair(size):
    """Each rank publishes its address, and reads all others' as gloo does, once all are there."""
    table, queries, prefix = Table(), [], "run/1/0/"

    class Connected(RemoteStore):
        __init__ = PolledStore.__init__

        def _ask(self, verb, keys, *values):
            queries.append(verb)
            return table.answer(Query(0, verb, tuple(keys), *map(str.encode, values)))[1]

    store, keys = Connected(), [f"{prefix}0/rank_{rank}" for rank in range(size)]
    for key in keys:
        store.set(key, "address")
    for _ in range(size):
        with store.connecting(prefix):
            assert {store.get(key) for key in keys} == {b"address"}
    return len(queries)


def _explained(snapshots, left=(), failures=None):
    activity = {r: Activity.LEFT if r in left else Activity.RUNNING for r in snapshots}
    found = diagnose(snapshots, activity)
    verdict = None if failures else found.verdict
    incident = Incident(activity, failures or {}, verdict=verdict, waits=found.unmatched)
    return "\n".join(report(incident, SOURCES).traceback)


def _waiting(call=SUM):
    return Op(1, call, SITE, done=False, blocking=True)


def one_raises(size):
    halted = Failure("KeyboardInterrupt", "", where=SITE, halted=True)
    failures = {**dict.fromkeys(range(size), halted), 7: Failure("ValueError", "bad")}
    return _explained(_world(size, lambda rank: rank != 7 and _waiting()), {7}, failures)


def half_leave(size):
    snapshots = _world(size, lambda rank: rank < size // 2 and _waiting())
    return _explained(snapshots, range(size // 2, size))


def mismatch(size):
    odd = Call("barrier", "", 2)
    return _explained(_world(size, lambda rank: _waiting(odd if rank == 7 else SUM)))


def ring(size):
    def receiving(rank):
        channel = Channel("0", ((rank + 1) % size, rank), 0)
        return Snapshot(1, (ChannelSummary(channel, (_waiting(Call("recv", "", 3)),)),))

    return _explained({rank: receiving(rank) for rank in range(size)})


def stacks(size):
    shared = [Frame("<module>", SITE.file, 1), *(Frame(f"f{n}", "lib.py", n) for n in range(20))]
    tops = {rank: Frame("load" if rank == 7 else "wait", "lib.py", 99) for rank in range(size)}
    threads = {rank: [Thread("main", (*shared, top), True)] for rank, top in tops.items()}
    return stack_tree(threads, False, SOURCES)


def comparing(size):
    leaves = {
        rank: {f".p{n}": Leaf("float32[8]", str(rank * (n == 3)), 1) for n in range(20)}
        for rank in range(size)
    }
    gaps = [(suspect, Gap(0.5, False)) for suspect in find_suspects(leaves)]
    return compare_report("model", leaves, {}, gaps).bundle["text/plain"]


def profiling(size):
    profiles = {rank: Profile(0, 1, (0.5 * (rank != 7),) * 240, {}) for rank in range(size)}
    return profile_bundle(profiles, "")["text/plain"]


SCENES = (merging, one_raises, half_leave, mismatch, ring, stacks, comparing, profiling)
