"""The record of a run, and its pictures, from samples that are made up."""

import json
import xml.etree.ElementTree as ElementTree

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.analysis.pace import Gathering, Use, waits
from ddpkernel.analysis.panel import panel
from ddpkernel.analysis.runs import Curve, Run
from ddpkernel.analysis.runs_report import report
from ddpkernel.protocol.progress import Pace, Sample


def sample(step, loss, name="opt"):
    return Sample(0, name, step, step / 10, repr(loss), 1, False, 0.1, None, None)


def run_of(losses, names=("opt",)):
    run = Run(1, "", "", 2, 0.0, curves={name: Curve(1) for name in names})
    for step, loss in enumerate(losses, 1):
        for name, curve in run.curves.items():
            curve.add({0: sample(step, loss, name), 1: sample(step, loss * 3, name)}, step)
    return run


def test_a_curve_stays_small_and_keeps_its_mean():
    points = run_of(map(float, range(20_000))).main.points
    assert len(points) <= 512 and points[-1].step == sum(p.samples for p in points) == 20_000
    assert sum(p.loss * p.samples for p in points) / 20_000 == pytest.approx(19_999)
    assert all((p.low, p.high) == pytest.approx((p.loss / 2, p.loss * 1.5)) for p in points)


@given(st.lists(st.floats(width=32), min_size=1, max_size=30))
def test_any_losses_can_be_drawn_and_stored(losses):
    run = run_of(losses, ["<b>&"])
    assert msgspec.json.decode(msgspec.json.encode(run), type=Run) == run
    for bundle in (panel(run, [run], 1.0, None, {}), report([run], {}, 0)):
        paths = ElementTree.fromstring(f"<p>{bundle['text/html']}</p>").iter("path")
        assert not any("nan" in path.get("d") or "inf" in path.get("d") for path in paths)


@pytest.mark.parametrize(("size", "heading"), [(16, ">rank<"), (4096, " of 4096 ranks<")])
def test_the_fullest_panel_is_under_50_kb_and_shows_the_straggler(size, heading):
    run = run_of((1 / n + n % 7 for n in range(1, 2000)), ["a", "b", "c", "d"])
    for step in range(200):
        run.mark("save", step)
    uses = {rank: Use(0.0 if rank == 11 else 0.5, 0.0, 10**9) for rank in range(size)}
    bundle = panel(run, [run] * 9, 12.0, 90.0, uses)
    assert len(json.dumps(bundle)) < 50_000 and heading in bundle["text/html"]
    assert "rank 11 waits 0% for ranks" in bundle["text/plain"]


def test_only_steps_that_all_ranks_have_sampled_count():
    gathering, found = Gathering([0, 1]), []
    for rank, step in [(0, 2), (0, 4), (0, 6), (1, 4), (0, 8), (1, 8)]:
        found += gathering.add(rank, sample(step, 1.0), 0.0)
    assert [[one.step for one in by_rank.values()] for by_rank in found] == [[4, 4], [8, 8]]


def test_a_rank_that_never_steps_holds_nothing_up_for_long():
    gathering = Gathering([0, 1])
    found = [one for step in range(9) for one in gathering.add(0, sample(step, 1.0), step)]
    assert [by_rank[0].step for by_rank in found] == list(range(9))


def test_work_beside_an_operation_is_no_wait():
    def pace(*times):
        return Pace(1.0, 0.0, 0.05, list(enumerate(times)), 0, None)

    found = waits({0: pace(-0.04, -0.03), 1: pace(-0.02, -0.01)})  # two buckets of a backward
    assert found == pytest.approx({0: 0.02, 1: 0.0})
