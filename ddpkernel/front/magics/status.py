"""`%ddp status`."""

import asyncio
import contextlib

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.supervise.polling import take_snapshots
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.insights import AskUsage, Memory
from ddpkernel.protocol.verdicts import Activity
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.render import deaths
from ddpkernel.render.groups import collectives_table, groups_table
from ddpkernel.render.hosts import unreachable
from ddpkernel.render.sources import Sources
from ddpkernel.render.tables import joined, paragraph, seconds_text, size_text, table
from ddpkernel.render.verdicts import awaited

_WAIT_SECONDS = 0.05


async def status_bundle(
    cluster: Cluster, sources: Sources, collectives: bool, cells: str
) -> Bundle:
    """`cells` says how the latest ones stand."""
    assert cluster.placement is not None
    memory = await cluster.memory()
    running = {member.rank for member in cluster.members if member.busy}
    answered = await take_snapshots(cluster, collectives, 0.3 if running else 1.0, last=True)
    progress = _progress(cluster, running, answered)
    on_gpu = [m for m in cluster.members if m.spec.device != "cpu" and m.rank in answered]
    gpu = dict(zip(on_gpu, await asyncio.gather(*map(_gpu_memory, on_gpu)), strict=True))
    header = ["rank", "host", "pid", "device", "state"]
    header += ["step", "steps/s", "waits for"] * bool(progress) + ["memory (peak)", "last cell"]
    rows = [
        [
            str(member.rank),
            member.host.name,
            str(member.pid),
            member.spec.device,
            _state(member, answered),
            *progress.get(member.rank, ()),
            _memory_text(memory.get(member.rank)),
            "" if member.seconds is None else seconds_text(member.seconds),
            *([_memory_text(gpu.get(member))] if gpu else []),
        ]
        for member in cluster.members
    ]
    count, pid = f"{len(rows)} ranks" if rows[1:] else "1 rank", cluster.members[0].pid
    where = f" on {cluster.members[0].host.name}" if cluster.remote else ""
    attach = (
        f"Attach by pid, as for rank 0{where}: gdb -p {pid} or lldb -p {pid} (sudo may be needed)."
    )
    caption = f"{count} on {cluster.placement.backend}. {cluster.placement.notice}".strip()
    if partitions := cluster.partitions():
        caption += f" At present, {unreachable(partitions)}."
    snapshots = {member.rank: member.snapshot for member in cluster.members if not member.death}
    return joined(
        *([paragraph(cells)] if cells else []),
        table(caption, header + ["GPU memory (peak)"] * bool(gpu), rows, attach),
        groups_table(snapshots),
        *([collectives_table(snapshots, sources)] if collectives else []),
    )


def _progress(cluster: Cluster, running: set[int], answered: set[int]) -> dict[int, list[str]]:
    """Each rank's step, rate and wait. Nothing where no rank is at work or has trained."""
    snapshots = cluster.snapshots()
    if not (running or any(snapshot.step for snapshot in snapshots.values())):
        return {}
    activity = {rank: Activity.RUNNING if rank in running else Activity.LEFT for rank in snapshots}
    waits = {
        wait.rank: f"{'perhaps ' * wait.guessed}{awaited(wait)}, {seconds_text(wait.op.age)} "
        f"in {wait.op.call.op}"
        for wait in diagnose(snapshots, activity).waits
        if wait.op.age > _WAIT_SECONDS  # snapshots are not simultaneous
    }
    return {
        rank: [
            str(one.step or ""),
            f"{one.per_second:.3g}" if one.training and one.per_second else "",
            waits.get(rank) or (one.blocker.what if one.blocker else ""),
        ]
        if rank in answered
        else ["", "", ""]
        for rank, one in snapshots.items()
    }


async def _gpu_memory(member: RankHandle) -> Memory | None:
    with contextlib.suppress(KernelError):
        return await member.ask(AskUsage(), Memory)
    return None


def _memory_text(memory: Memory | None) -> str:
    return f"{size_text(memory.current)} ({size_text(memory.peak)})" if memory else ""


def _state(member: RankHandle, answered: set[int]) -> str:
    if member.death:
        return f"dead: {deaths.how(member.death)}"
    return "not answering" if member.rank not in answered else "busy" if member.busy else "idle"
