"""Variables packed for another rank. They go in one pickle, which keeps the ties between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ddpkernel.protocol.errors import UsageError
from ddpkernel.rank.compat import modules
from ddpkernel.rank.copy import pickling
from ddpkernel.rank.state.cell_sources import CellSource, collect
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.find import everything, identities, is_parameter, variables


class Payload(NamedTuple):
    """What goes beside the pickle, which has the values, their gradients and the findings."""

    storages: int  # how many of the parts that follow the pickle are
    cells: dict[str, CellSource]
    source: Membership
    shared_refs: dict[str, int]  # how much each other variable shares with these
    hooks: dict[str, int]  # how many each parameter has. No pickle holds them


def pack(
    namespace: dict[str, Any], names: Sequence[str], source: Membership
) -> tuple[Payload, pickling.Pickled, set[str]]:
    """The variables as they travel, and the keys of the DDP models among them."""
    values = {name: namespace[name] for name in names}
    held = {id(item) for value in values.values() for _, item in everything(value)}
    others = {n: v for n, v in variables(namespace).items() if n not in values} if held else {}
    # What an optimizer trains is not copied with it, if some other variable has it.
    trained = all_identities(values) - held
    anchors: dict[int, list[Any]] = {}
    for name, value in others.items() if trained else ():
        for path, item in everything(value):
            if id(item) in trained:
                anchors.setdefault(id(item), []).append((name, path))
    parameters, findings = parameters_of(values), pickling.PickleFindings()
    gradients = {path: parameter.grad for path, parameter in parameters.items()}
    try:
        pickled = pickling.dumps((values, gradients, findings), anchors, findings)
    except Exception as error:
        culprit = next((name for name in names if _fails(values[name], anchors)), names[0])
        raise UsageError(f"`{culprit}` can't be copied: {error}") from None
    hooks = {path: modules.hook_count(one) for path, one in parameters.items()}
    cells, shared = collect(findings.files), shared_refs(values, others)
    return Payload(len(pickled.storages), cells, source, shared, hooks), pickled, findings.replicas


def _fails(value: Any, anchors: pickling.Anchors) -> bool:
    try:
        pickling.dumps(value, anchors, pickling.PickleFindings())
    except Exception:
        return True
    return False


def parameters_of(values: Mapping[str, Any]) -> dict[str, Any]:
    found = ((name + path, item) for name in values for path, item in everything(values[name]))
    return {path: item for path, item in found if is_parameter(item)}


def all_identities(values: Mapping[str, Any]) -> set[int]:
    return {identity for value in values.values() for identity in identities(value)}


def shared_refs(values: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, int]:
    copied = all_identities(values)
    return {name: len(copied & identities(value)) for name, value in others.items()}
