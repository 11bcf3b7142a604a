"""What each rank is told when it is launched."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ddpkernel.cluster.fleet import Host
from ddpkernel.protocol.environment import interface_environment, rank_environments
from ddpkernel.protocol.hosts import RankSpec, StoreAddress
from ddpkernel.protocol.placement import Placement


def rank_specs(
    placement: Placement, hosts: Sequence[Host], run_id: str, launcher: str
) -> Iterator[tuple[RankSpec, Host]]:
    """What stays the same for a rank and any that takes its place."""
    first = hosts[placement.rank_slots[0].host]
    assert first.route is not None and first.ready is not None
    master = (first.route.address, first.ready.store_port)
    run = uuid.uuid4().hex
    environments = rank_environments(placement, master, run_id, launcher == "slurm")
    for rank, (slot, environment) in enumerate(
        zip(placement.rank_slots, environments, strict=True)
    ):
        spec = RankSpec(
            uid="",
            rank=rank,
            local_rank=int(environment["LOCAL_RANK"]),
            world_size=len(placement.rank_slots),
            device=slot.device,
            backend=placement.backend,
            no_nccl=placement.no_nccl,
            environment=environment,
            connection={},
            run=run,
        )
        yield spec, hosts[slot.host]


def reaching(
    spec: RankSpec,
    host: Host,
    connection: dict[str, Any],
    store: StoreAddress | None,
    chosen: Collection[str],
) -> RankSpec:
    """The spec of one new process, with its ways to the kernel and to its peers."""
    assert host.route is not None
    return replace(
        spec,
        uid=uuid.uuid4().hex,
        environment={**spec.environment, **interface_environment(host.route, host.hello, chosen)},
        connection={**connection, "interface": f"tcp://{host.hello.front}"},
        store=store,
    )
