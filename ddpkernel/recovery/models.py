"""Decides which models have to be reset after a cell, and finds those that it left unequal."""

from collections.abc import Collection, Mapping

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Op
from ddpkernel.protocol.training import ModelState, TrainingState
from ddpkernel.render.labels import alike

States = Mapping[int, TrainingState]


def _by_key(states: States) -> dict[str, list[tuple[int, ModelState]]]:
    models: dict[str, list[tuple[int, ModelState]]] = {}
    for rank in sorted(states):
        for model in states[rank].models:
            models.setdefault(model.key, []).append((rank, model))
    return models


def models_to_reset(states: States) -> tuple[str, ...]:
    """Their keys. One that the cell left alone is spared: its forward may await a backward."""
    keys = set(out_of_phase(states))
    for key, found in _by_key(states).items():
        parts = [model for _, model in found]
        harmless = any(part.suspect for part in parts) and not any(part.mid_step for part in parts)
        if harmless or any(p.needs_reset for p in parts):
            keys.add(key)
    return tuple(sorted(keys))


def discarded_steps(states: States, keys: Collection[str]) -> set[str]:
    """The names of the models whose step a reset of these discards. One with no name gives ''."""
    models = (model for state in states.values() for model in state.models if model.key in keys)
    return {model.name for model in models if model.mid_step and (model.name or model.used)}


def caveats(states: States, keys: Collection[str]) -> set[str]:
    models = (model for state in states.values() for model in state.models if model.key in keys)
    return {
        text.format(f"`{model.name}`") for model in models if model.name for text in model.caveats
    }


def out_of_phase(states: States) -> tuple[str, ...]:
    models = sorted(_by_key(states).items())
    return tuple(key for key, found in models if len({model.phase for _, model in found}) > 1)


def diverged_models(states: States) -> dict[str, tuple[Ranks, ...]]:
    """The models whose replicas differ, by name, with the sets of ranks that agree."""
    diverged = {}
    for replicas in _by_key(states).values():
        agreeing = _agreeing({rank: replica.checksum for rank, replica in replicas})
        name = next((replica.name for _, replica in replicas if replica.name), None)
        # One that was replaced lingers until it is collected, and is not worth telling again.
        if len(agreeing) > 1 and (name or any(replica.changed for _, replica in replicas)):
            diverged[name or ""] = agreeing
    return diverged


def untrusted_results(states: States, diverged: bool) -> dict[int, Op]:
    """Gradients are discarded with their step, unless an update by hand has applied them."""
    passed = {rank: state.ran_past for rank, state in states.items() if state.ran_past}
    return {rank: op for rank, op in passed.items() if diverged or not op.backward}


def _agreeing(values: Mapping[int, object]) -> tuple[Ranks, ...]:
    return tuple(ranks for ranks, value in alike(values) if value is not None)
