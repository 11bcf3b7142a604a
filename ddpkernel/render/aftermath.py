"""The end of a failed cell's error: what state is left."""

from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.protocol.training import ModelError
from ddpkernel.render import gpus
from ddpkernel.render.hosts import unreachable
from ddpkernel.render.labels import agree, alike, at_most, quoted
from ddpkernel.render.sources import Sources
from ddpkernel.render.training import about_gradients, about_steps


def what_is_left(incident: Incident, sources: Sources) -> list[str]:
    return _state(incident, sources) + [incident.continue_offer] * bool(incident.continue_offer)


def _state(incident: Incident, sources: Sources) -> list[str]:
    lines = ["This cell was not run."] if incident.before_cell else []
    lines += gpus.about_memory(incident) + gpus.about_queued_work(incident, sources)
    lines += about_models(incident)
    if incident.lost_groups:
        groups = "; ".join(at_most([name_ranks(g) for g in sorted(incident.lost_groups)], 8))
        lines.append(f"These subgroups are gone, and must be made again on all ranks: {groups}.")
    survivors = sorted(incident.activity.keys() - incident.deaths.keys() - set(incident.unreplaced))
    if replaced := tuple(sorted(incident.replaced)):
        fresh = agree(replaced, "A fresh, empty rank has", "Fresh, empty ranks have")
        lines.append(f"{fresh} taken the place of {name_ranks(replaced)}.")
        if survivors and incident.differences.sharded:
            lines[-1] += " Shards that were there are lost."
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
            "Cells still run, and each tries the repair again first. If the cause stays, you need "
            "new ranks. `%ddp restart` gives empty ones."
        )
    if incident.lost_gpus:
        return lines + gpus.about_lost_gpus(incident)
    lines += [incident.resume] if incident.resume else []
    ready = (
        "The process group is ready again. " if incident.rebuilt and not incident.unrepaired else ""
    )
    if not survivors:
        return [*lines, f"{ready}All variables are lost."]
    where = f" on {name_ranks(survivors)}" if incident.deaths or incident.unreplaced else ""
    variables = "Other variables" if incident.differences.spoiled else "Variables"
    return [*lines, f"{ready}{variables}{where} are kept."]


def about_models(incident: Incident) -> list[str]:
    lines, size = model_errors(incident), len(incident.activity)
    if incident.continue_offer:
        return (
            lines + sorted(incident.caveats) + about_steps(incident.differences, size, remedy=False)
        )
    if incident.discarded:
        lines.append(
            f"Any step under way in {quoted(incident.discarded) or 'a model'} was discarded: "
            "start again from zero_grad() and the forward."
        )
    else:
        lines += about_gradients(incident.differences)
    lines += sorted(incident.caveats)
    if incident.unknown_models:
        lines.append(
            f"A step of {quoted(incident.unknown_models) or 'a model'} was cut in the middle of "
            "its collectives. The kernel doesn't know that kind of model, so it was not reset."
        )
    return lines + about_steps(incident.differences, size)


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
