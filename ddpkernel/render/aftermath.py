"""The end of a failed cell's error: what state is left."""

from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import Ranks, format_ranks, name_ranks
from ddpkernel.protocol.training import ModelError
from ddpkernel.render.hosts import unreachable
from ddpkernel.render.labels import agree, alike, at_most


def what_is_left(incident: Incident) -> list[str]:
    lines = ["This cell was not run."] if incident.before_cell else []
    lines += about_models(incident)
    if incident.lost_groups:
        groups = "; ".join(at_most([name_ranks(g) for g in sorted(incident.lost_groups)], 8))
        lines.append(f"These subgroups are gone, and must be made again on all ranks: {groups}.")
    survivors = sorted(incident.activity.keys() - incident.deaths.keys() - set(incident.unreplaced))
    if replaced := tuple(sorted(incident.replaced)):
        fresh = agree(replaced, "A fresh, empty rank has", "Fresh, empty ranks have")
        lines.append(f"{fresh} taken the place of {name_ranks(replaced)}.")
        if survivors:
            command = f"%ddp copy NAMES --from {survivors[0]} --to {format_ranks(replaced)}"
            lines[-1] += f" To refill: {command}"
    for ranks, why in alike(incident.start_errors):
        lines.append(f"No new process could take the place of {name_ranks(ranks)}: {why}")
    if incident.unreplaced:
        it = agree(incident.unreplaced, "it", "them")
        lines.append(
            f"Without {name_ranks(incident.unreplaced)}, the default group can't be used. Cells "
            f"under `%%rank {format_ranks(survivors)}` still run. The next cell that needs {it} "
            f"tries again, and gets {it} fresh and empty."
        )
    if incident.partitions:
        lines.append(
            f"While {unreachable(incident.partitions)}, the groups across them can't be used. "
            "Other code still runs, and the first cell after the network is back repairs them."
        )
    if incident.unrepaired:
        lines.append(
            f"The process group could not be repaired: {incident.unrepaired}\n"
            "Cells still run, and each tries the repair again first. If the cause stays, save what "
            "you need, then run `%ddp restart`."
        )
    ready = (
        "The process group is ready again. " if incident.rebuilt and not incident.unrepaired else ""
    )
    if not survivors:
        return [*lines, f"{ready}All variables are lost."]
    where = f" on {name_ranks(survivors)}" if incident.deaths or incident.unreplaced else ""
    return [*lines, f"{ready}Variables{where} are intact."]


def about_models(incident: Incident) -> list[str]:
    lines, size = model_errors(incident), len(incident.activity)
    if incident.discarded:
        lines.append(
            f"Any step under way in {_quoted(incident.discarded) or 'a model'} was discarded: "
            "start again from zero_grad() and the forward."
        )
    lines += sorted(incident.caveats)
    for name, sets in incident.diverged.items():
        model = f"`{name}`" if name else "a DDP model"
        command = _to_even(f"{name or 'MODEL'} OPTIMIZER", sets, size)
        lines.append(f"The replicas of {model} now have different weights {command}")
    if uneven := incident.uneven:
        names = ", ".join(f"`{name}`" for name in uneven)
        command = _to_even(" ".join(uneven), next(iter(uneven.values())), size)
        lines.append(f"The learning rate or step count of {names} differs between ranks {command}")
        lines[-1] += ", or step the scheduler on the ranks that are behind."
    for name, sets in incident.uneven_scalers.items():
        command = _to_even(name, sets, size)
        lines.append(f"The loss scale of `{name}`, or when it will next grow, differs {command}")
    if len(steps := alike(incident.sharded_steps)) > 1:
        counts = ", ".join(
            at_most([f"{count} on {name_ranks(ranks)}" for ranks, count in steps], 8)
        )
        lines.append(
            f"A sharded model is only partly updated: optimizer steps in this cell were {counts}. "
            "Load a checkpoint if that matters."
        )
    elif incident.aborted_nccl and any(incident.sharded_steps.values()):
        lines.append(
            "A sharded model's last optimizer step may have run on unfinished gradients. "
            "Load a checkpoint if that matters."
        )
    return lines


def model_errors(incident: Incident) -> list[str]:
    ranks: dict[ModelError, list[int]] = {}
    for rank, errors in sorted(incident.model_errors.items()):
        for error in errors:
            ranks.setdefault(error, []).append(rank)
    return sorted(
        f"{f'`{error.name}`' if error.name else f'A {error.kind} model'} could not be checked or "
        f"reset on {name_ranks(where)} ({error.error}). Make it again before you train it."
        for error, where in ranks.items()
    )


def _quoted(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names) if name)


def _to_even(names: str, sets: tuple[Ranks, ...], world_size: int) -> str:
    agreeing = " / ".join(at_most([name_ranks(ranks) for ranks in sets], 8))
    holders = [rank for ranks in sets for rank in ranks]
    targets = "all" if len(holders) == world_size else format_ranks(holders)
    source = max(sets, key=len)[0]
    return f"({agreeing}). To make them equal: %ddp copy {names} --from {source} --to {targets}"
