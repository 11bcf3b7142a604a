"""Which device and backend each rank gets: a pure function of what the machines have."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ddpkernel.protocol.errors import UsageError

MAX_RANKS_PER_HOST = 256
CPU_RANKS = 2
# What an idle rank adds, rounded up. Forked ranks share torch's pages with their parent.
RANK_BYTES = {"fork": 50 << 20, "spawn": 250 << 20}


class Gpu(Struct, frozen=True):
    uuid: str
    slices: tuple[str, ...] = ()  # MIG instances, by UUID


class Inventory(Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    accelerator: str = ""  # the type of device that torch was built for, such as cuda or xpu
    backend: str = ""  # torch's own for that type, such as nccl, if this build has it
    unusable: str = ""  # why torch can use none of them, if it can't
    free_bytes: int = 1 << 40


class RankSlot(Struct, frozen=True):
    device: str
    visible: str | None = None  # this rank's own CUDA_VISIBLE_DEVICES, where it needs one
    host: int = 0


class Placement(Struct, frozen=True):
    backend: str
    rank_slots: tuple[RankSlot, ...]
    no_nccl: str = ""  # why these ranks can't use NCCL, if they can't
    notice: str = ""

    @property
    def counts(self) -> dict[int, int]:
        # Of ranks, for each host that has any.
        return Counter(slot.host for slot in self.rank_slots)


class Offer(NamedTuple):
    host: str
    inventory: Inventory
    ranks: int | None


class _Device(Struct, frozen=True):
    gpu: str
    mig: str | None = None


def parse_gpu_listing(listing: str) -> tuple[Gpu, ...]:
    """Reads the output of `nvidia-smi -L`."""
    gpus: list[Gpu] = []
    for uuid in re.findall(r"\(UUID: ((?:GPU|MIG)-[^)\s]+)\)", listing):
        if uuid.startswith("GPU"):
            gpus.append(Gpu(uuid))
        elif gpus:
            gpus[-1] = Gpu(gpus[-1].uuid, (*gpus[-1].slices, uuid))
    return tuple(gpus)


def _devices_of(gpu: Gpu) -> list[_Device]:
    return [_Device(gpu.uuid, mig) for mig in gpu.slices] or [_Device(gpu.uuid)]


def _named_devices(name: str, gpus: tuple[Gpu, ...]) -> list[_Device]:
    if name.isascii() and name.isdigit():
        return _devices_of(gpus[int(name)]) if int(name) < len(gpus) else []
    if name.startswith("GPU-"):
        matches = [gpu for gpu in gpus if gpu.uuid.startswith(name)]
        return _devices_of(matches[0]) if len(matches) == 1 else []
    if name.startswith("MIG-"):
        slices = [d for gpu in gpus for d in _devices_of(gpu) if (d.mig or "").startswith(name)]
        return slices if len(slices) == 1 else []
    return []


def _visible_devices(inventory: Inventory) -> list[_Device]:
    return [] if inventory.unusable else _named_as_visible(inventory)


def _named_as_visible(inventory: Inventory) -> list[_Device]:
    if not inventory.accelerator:
        return []
    if inventory.visible is None:
        return [device for gpu in inventory.gpus for device in _devices_of(gpu)]
    devices: list[_Device] = []
    # As in CUDA, the list ends at the first unknown name, and a repeated one voids it.
    for name in inventory.visible.split(","):
        named = _named_devices(name.strip(), inventory.gpus)
        if not named:
            break
        if set(named) & set(devices):
            return []
        devices += named
    return devices


def count_gpus(inventory: Inventory) -> int:
    """How many ranks could run on NCCL, which takes MIG slices of one GPU for one device."""
    return len({device.gpu for device in _visible_devices(inventory)})


def place(inventory: Inventory, ranks: int | None, backend: str, start_method: str) -> Placement:
    """Places the ranks, or refuses with the counts and the ways out."""
    devices = _visible_devices(inventory)
    if backend == "nccl" or len({d.gpu for d in devices}) >= (ranks or len(devices)):
        devices = list({device.gpu: device for device in reversed(devices)}.values())[::-1]
    count = ranks or len(devices) or CPU_RANKS
    _check_capacity(inventory, count, start_method)
    no_nccl = _why_not_nccl(inventory, count)
    if backend == "nccl" and no_nccl:
        gpus = count_gpus(inventory)
        fewer = f"start at most {gpus} (-n {gpus}), " if 0 < gpus < count else ""
        raise UsageError(
            f"The nccl backend can't run here: {no_nccl}. "
            f"You can {fewer}use --backend gloo or auto, or make more GPUs visible."
        )
    rank_slots = tuple(_rank_slot(devices, rank, inventory.accelerator) for rank in range(count))
    if inventory.unusable and _named_as_visible(inventory):
        return Placement(
            "gloo", rank_slots, no_nccl, f"The ranks run on the CPU, because {no_nccl}."
        )
    if backend == "auto" and inventory.backend not in ("", "nccl") and count <= len(devices):
        return Placement(inventory.backend, rank_slots, no_nccl, _limited_repair(inventory.backend))
    if backend == "auto" and no_nccl and devices:
        return Placement("gloo", rank_slots, no_nccl, _gloo_notice(no_nccl))
    return Placement("gloo" if no_nccl or backend == "gloo" else "nccl", rank_slots, no_nccl)


def place_on_hosts(offers: Sequence[Offer], backend: str, start_method: str) -> Placement:
    """Ranks are contiguous by host, and NCCL is used only if every host can."""
    if len(offers) == 1:
        return place(offers[0].inventory, offers[0].ranks, backend, start_method)
    rank_slots: list[RankSlot] = []
    parts: list[Placement] = []
    no_nccl, owners = "", dict[str, str]()
    for index, (host, inventory, ranks) in enumerate(offers):
        if ranks == 0:
            continue
        try:
            part = place(inventory, ranks, backend, start_method)
        except UsageError as error:
            raise UsageError(f"On host {host}: {error}") from None
        parts.append(part)
        rank_slots += [replace(slot, host=index) for slot in part.rank_slots]
        no_nccl = no_nccl or (part.no_nccl and f"on host {host}, {part.no_nccl}")
        for device in _visible_devices(inventory):
            if (owner := owners.setdefault(device.gpu, host)) != host:
                no_nccl = no_nccl or f"hosts {owner} and {host} are one machine, with the same GPUs"
    if backend == "nccl" and no_nccl:
        raise UsageError(f"The nccl backend can't run here: {no_nccl}. Name it once, or use gloo.")
    if len({part.backend for part in parts}) == 1 and parts[0].backend not in ("gloo", "nccl"):
        return replace(parts[0], rank_slots=tuple(rank_slots))
    unusable = any(
        offer.inventory.unusable and _named_as_visible(offer.inventory) for offer in offers
    )
    notice = _gloo_notice(no_nccl) if unusable or (backend == "auto" and no_nccl and owners) else ""
    chosen = "gloo" if no_nccl or backend == "gloo" else "nccl"
    return Placement(chosen, tuple(rank_slots), no_nccl, notice)


def _limited_repair(backend: str) -> str:
    return (
        f"On {backend}, repair is not supported: a rank that waits in a collective can't be "
        "released. A failure may need two interrupts, and cost that rank's variables."
    )


def _gloo_notice(no_nccl: str) -> str:
    return (
        f"Using gloo, because {no_nccl}. Ranks may share a GPU: put tensors on `device`, "
        "not on cuda:LOCAL_RANK. Gloo can't send or recv CUDA tensors."
    )


def _rank_slot(devices: list[_Device], rank: int, kind: str) -> RankSlot:
    if not devices:
        return RankSlot("cpu")
    index = rank % len(devices)
    if any(device.mig for device in devices):
        # CUDA shows a process only one MIG instance.
        return RankSlot("cuda:0", devices[index].mig or devices[index].gpu)
    return RankSlot(f"{kind}:{index}")


def _why_not_nccl(inventory: Inventory, ranks: int) -> str:
    if inventory.unusable and _named_as_visible(inventory):
        return f"torch can't use this machine's GPUs ({inventory.unusable})"
    if inventory.backend != "nccl":
        return f"this build of torch has no NCCL, so {ranks} rank(s) have 0 GPUs to use it on"
    gpus = count_gpus(inventory)
    if gpus >= ranks:
        return ""
    reason = f"NCCL needs a GPU for each rank, and there are {ranks} rank(s) for {gpus} GPU(s)"
    if len(_visible_devices(inventory)) > gpus:
        reason += " (MIG slices of one GPU count as one)"
    if inventory.visible is not None:
        reason += f" with CUDA_VISIBLE_DEVICES={inventory.visible!r}"
    return reason


def _check_capacity(inventory: Inventory, ranks: int, start_method: str) -> None:
    if ranks > MAX_RANKS_PER_HOST:
        raise UsageError(f"{ranks} ranks is past the limit of {MAX_RANKS_PER_HOST} on one host.")
    each = RANK_BYTES[start_method]
    if ranks * each > inventory.free_bytes:
        raise UsageError(
            f"{ranks} ranks need about {ranks * each >> 20} MB of memory before they run anything, "
            f"and {inventory.free_bytes >> 20} MB is free. "
            f"At most {inventory.free_bytes // each} fit."
        )
