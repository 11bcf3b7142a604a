"""`%ddp status`."""

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.member import Member
from ddpkernel.front.watch import look
from ddpkernel.model.events import Bundle
from ddpkernel.render import deaths
from ddpkernel.render.tables import seconds_text, size_text, table

_HEADER = ("rank", "host", "pid", "device", "state", "memory", "last cell")


async def status_bundle(cluster: Cluster) -> Bundle:
    assert cluster.placement is not None
    host, memory, answered = (
        (await cluster.host()).host,
        await cluster.memory(),
        await look(cluster),
    )
    rows = [
        (
            str(member.rank),
            host,
            str(member.pid),
            member.spec.device,
            _state(member, answered),
            size_text(memory[member.rank]) if member.rank in memory else "",
            "" if member.seconds is None else seconds_text(member.seconds),
        )
        for member in cluster.members
    ]
    count = f"{len(rows)} ranks" if rows[1:] else "1 rank"
    pid = cluster.members[0].pid
    attach = f"Attach by pid, as for rank 0: gdb -p {pid} or lldb -p {pid} (sudo may be needed)."
    footer = f"{cluster.placement.notice}\n{attach}".strip()
    return table(f"{count} on {cluster.placement.backend}", _HEADER, rows, footer)


def _state(member: Member, answered: set[int]) -> str:
    if member.death:
        return f"dead: {deaths.how(member.death)}"
    return "not answering" if member.rank not in answered else "busy" if member.busy else "idle"
