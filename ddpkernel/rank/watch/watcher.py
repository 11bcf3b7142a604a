"""Observes optimizer steps: whether replicas stay equal, weights finite, and parameters in use."""

import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch

from ddpkernel.protocol.evidence import Finding, NotANumber, Weights
from ddpkernel.rank import frames
from ddpkernel.rank.compat import cuda, ddp, modules
from ddpkernel.rank.loops import routes
from ddpkernel.rank.state import live
from ddpkernel.rank.state.digest import sample
from ddpkernel.rank.state.find import is_a, parameter_groups, variable_of
from ddpkernel.rank.training.ddp import DdpHandler
from ddpkernel.rank.training.optimizers import steps_of
from ddpkernel.rank.training.steps import Steps
from ddpkernel.rank.watch.data import Data
from ddpkernel.rank.watch.files import Files
from ddpkernel.rank.watch.forwards import Forwards
from ddpkernel.rank.watch.observer import observer
from ddpkernel.rank.watch.progress import Progress, stride_within
from ddpkernel.rank.watch.reporter import Reporter

_SECONDS_BETWEEN, _MOST_STEPS_BETWEEN = 2.0, 1024
_SAMPLED, _MOST_PARAMETERS = 16, 512
_END_SECONDS = 0.05


class Watcher:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        steps: Steps,
        replicas: DdpHandler,
        reporter: Reporter,
        progress: Progress,
    ) -> None:
        self._namespace, self._steps, self._replicas = namespace, steps, replicas
        self._reporter, self._progress = reporter, progress
        self.files, self._data = Files(reporter), Data(reporter, namespace)
        self._forwards = Forwards(reporter, lambda model: self._name(model, "the model"))
        self._counts: dict[weakref.ref[Any], int] = {}  # of each optimizer's steps in this cell
        self.begin_cell(False, False)

    def begin_cell(self, watch: bool, reports_progress: bool) -> None:
        self._reporter.watching = watch
        self._progress.begin(reports_progress)
        self._counts.clear()
        self._names: dict[int, str] | None = None
        self._at_the_end: Callable[[], None] | None = None
        self._marks: dict[int, object] = {}
        self._told_of_nan = False

    def end_cell(self, finished: bool) -> None:
        self._send_the_rest(finished)
        self._at_the_end = None
        self._reporter.end()
        self._progress.begin(False)
        self.files.seen.clear()
        self._data.begin()
        self._forwards.begin()

    @observer
    def _send_the_rest(self, finished: bool) -> None:
        self._progress.end()
        if self._at_the_end and finished:
            self._at_the_end()
        deadline = time.monotonic() + _END_SECONDS
        while not self._reporter.send_ready() and time.monotonic() < deadline:
            time.sleep(0.001)

    @observer
    def note_load(self) -> None:
        self._progress.note_load()
        self._data.forget_orders()

    @observer
    def step_begins(self, optimizer: Any) -> None:
        if self._reporter.watching and (key := weakref.ref(optimizer)) not in self._counts:
            self._counts[key] = 0
            self._check_parameters_are_used(optimizer)

    @observer
    def step_ends(self, optimizer: Any) -> None:
        if cuda.capturing():
            return
        self._reporter.send_ready()
        self._progress.step_ends(optimizer)
        if self._reporter.watching:
            key = weakref.ref(optimizer)
            count = self._counts[key] = self._counts.get(key, 0) + 1
            self._data.step_ends(optimizer)
            self._forwards.step_ends(steps_of(optimizer))
            if self._is_sampled(count):
                self._sample(optimizer, f"{self._steps.begun}")

    def _is_sampled(self, count: int) -> bool:
        between = min(self._steps.per_second * _SECONDS_BETWEEN, _MOST_STEPS_BETWEEN)
        return count & (count - 1) == 0 or count % stride_within(between) == 0

    def _sample(self, optimizer: Any, when: str) -> None:
        place = self._reporter.place()
        trained = [p for group in parameter_groups(optimizer) for p in group["params"]]
        own = set(map(id, trained))
        models = [m for m in self._replicas.models() if own & set(map(id, m.parameters()))]
        makers = [self._describe(model, optimizer) for model in models]

        bypassed = (m for m in models if weakref.ref(m) not in self._forwards.models)
        caller = next(filter(None, (_caller_that_passed(m.module) for m in bypassed)), None)
        of_weights = self._reporter.place(caller) if caller else place
        del caller

        def observe(when: str) -> None:
            for model, make in zip(models, makers, strict=True):
                if make:
                    self._report_weights(model, make, when, of_weights)
            ends = [sample(p, _SAMPLED) for p in (*trained[:2], *trained[-2:]) if p.numel()]
            self._reporter.report(
                "nan",
                self._reporter.everyone,
                lambda *s: self._nan(optimizer, s),
                *ends,
                place=place,
            )

        observe(when)
        self._at_the_end = lambda: observe(f"end {self._steps.begun}")

    def _describe(self, model: Any, optimizer: Any) -> Callable[[dict[str, int]], Weights] | None:
        # None where replicas differ by design: in local SGD, and under join().
        record, mark = self._forwards.models.get(weakref.ref(model)), ddp.backward_mark(model)
        before, self._marks[id(model)] = self._marks.get(id(model)), mark
        if (
            ddp.may_differ_by_design(model)
            or model in self._forwards.stepped_locally
            or hasattr(optimizer, "averager")
        ):
            return None
        name = self._name(model, "a DDP model")
        rates = tuple(
            g["lr"] for g in parameter_groups(optimizer) if isinstance(g.get("lr"), float)
        )
        unknown = self._replicas.unsynced_names(model)
        flags = (record is None, mark == before or not any(mark), not all(mark))
        paths = [self._name(one, "").strip("`") for one in (model, optimizer)]
        to_copy = tuple(dict.fromkeys(map(variable_of, paths))) if all(paths) else ()
        return lambda digests: Weights(name, digests, rates, *flags, unknown, to_copy)

    def _report_weights(self, model: Any, make: Any, when: str, place: Any) -> None:
        named = [
            (n, p) for n, p in ddp.replicated_named(model) if p.numel() and not modules.is_shard(p)
        ]
        named = named[:: len(named) // _MOST_PARAMETERS + 1]
        parts = [sample(parameter, _SAMPLED).to(named[0][1].device) for _, parameter in named]

        def digest(joined: torch.Tensor) -> Any:
            if joined.isnan().any():
                return None
            pieces = joined.split([len(part) for part in parts])
            return make(
                {
                    n: zlib.crc32(x.numpy().tobytes())
                    for (n, _), x in zip(named, pieces, strict=True)
                }
            )

        ranks = tuple(sorted(torch.distributed.get_process_group_ranks(model.process_group)))
        key = f"weights {self._replicas.key(model)} {when}"
        self._reporter.report(key, ranks, digest, torch.cat(parts), place=place)

    def _nan(self, optimizer: Any, samples: tuple[torch.Tensor, ...]) -> NotANumber | None:
        if self._told_of_nan or not any(part.isnan().any() for part in samples):
            return None
        self._told_of_nan = True
        return NotANumber(self._name(optimizer, "an optimizer"), *self._forwards.first_nan())

    def _check_parameters_are_used(self, optimizer: Any) -> None:
        trained = [p for g in parameter_groups(optimizer) for p in g["params"] if p.requires_grad]
        if not (idle := [parameter for parameter in trained if parameter.grad is None]):
            return
        models = [one for one in live.find(self._namespace).values() if is_a(one, torch.nn.Module)]
        in_use = {id(p): p for model in models for p in model.parameters()}
        orphans, own = [p for p in idle if id(p) not in in_use], set(map(id, trained))
        # Those that have taken their place: they get gradients, and this optimizer lacks them.
        shapes = {p.shape for key, p in in_use.items() if key not in own and p.grad is not None}
        all_of_them = len(orphans) == len(trained)
        if (
            orphans
            and shapes
            and (all_of_them or {p.shape[1:] for p in orphans} <= {s[1:] for s in shapes})
        ):
            effect = (
                "so nothing is learning" if all_of_them else "so what replaced them is not learning"
            )
            name = self._name(optimizer, "An optimizer")
            finding = Finding(
                "unused",
                f"{name} holds parameters that the model no longer uses, {effect}. "
                "Make it after fully_shard, FSDP or any change to the model.",
            )
            self._reporter.report("unused", self._reporter.everyone, lambda: finding)

    def _name(self, value: Any, otherwise: str) -> str:
        if self._names is None:
            self._names = {id(one): f"`{p}`" for p, one in live.find(self._namespace).items()}
        return self._names.get(id(value), otherwise)


def _caller_that_passed(module: Any) -> FrameType | None:
    """The frame that gave it to one of the user's functions, which is then not to blame."""
    for frame in reversed(frames.callers()):
        code = frame.f_code
        if code.co_filename in frames.cell_files and routes.is_function(code):
            given = frames.take_locals(frame, ())
            if any(given.get(name) is module for name in code.co_varnames[: code.co_argcount]):
                return frame.f_back
    return None
