"""A page that updates displays in place: it is never cleared unasked, and never gets shorter."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from outputs import Run, events, printed, settled, shown, shuffled

from ddpkernel.protocol.events import Clear, Display, Printed, Warned, Write
from ddpkernel.runner.check import Tolerance, differences


def held_still(run):
    page = run.finish()
    assert run.heights == sorted(run.heights)
    assert all(message["msg_type"] != "clear_output" for message in page.messages)
    return page


def lines_of(page):
    return [line for line in page.text.splitlines() if line.strip()]


units = st.one_of(
    st.builds(
        printed, st.sampled_from(["a", "b", "c\nd"]), stream=st.sampled_from(["stdout", "stderr"])
    ),
    st.builds(lambda text: [shown(text)], st.sampled_from("xy")),
    st.builds(
        lambda text: [Display("display_data", {"text/html": text}, {})], st.sampled_from("xy")
    ),
    st.builds(
        lambda text: [Display("execute_result", {"text/plain": text}, {})], st.sampled_from("12")
    ),
    st.builds(lambda text: [Warned("UserWarning", text)], st.sampled_from("vw")),
)


@given(st.lists(st.lists(units, max_size=8), min_size=1, max_size=4), st.integers())
def test_whatever_the_timing_the_page_is_a_baseline_for_the_settled_form(ranks, seed):
    ranks = [[event for unit in own for event in unit] for own in ranks]
    page, expected = shuffled(ranks, seed, in_place=True), settled(*ranks)
    assert all(message["msg_type"] != "clear_output" for message in page.messages)
    assert not differences(page.outputs, expected.outputs, tuple(range(len(ranks))), Tolerance())


@given(
    st.lists(st.lists(events, max_size=12), min_size=1, max_size=4),
    st.integers(),
    st.sampled_from([20, 10**6]),
)
def test_only_the_user_clears_the_page(ranks, seed, limit):
    kinds = {
        message["msg_type"]
        for message in shuffled(ranks, seed, in_place=True, limit=limit).messages
    }
    assert "clear_output" not in kinds or any(type(e) is Clear for own in ranks for e in own)


def test_what_all_ranks_agree_on_is_a_stream_and_a_late_rank_joins_its_line():
    run = Run(2, in_place=True)
    for rank in (0, 1):
        run.add(rank, printed("together"))
    run.wait(0.2)
    run.add(0, printed("late"))
    run.wait(0.2)
    assert run.page.text == "together\n[rank 0] late\n"
    run.wait(60)
    run.add(1, printed("late"))
    run.wait(0.2)
    page = held_still(run)
    assert page.text == "together\nlate\n"
    assert [output["output_type"] for output in page.outputs] == ["stream", "display_data"]


def test_a_late_result_is_one_result():
    run, result = Run(2, in_place=True), Display("execute_result", {"text/plain": "42"}, {})
    for rank in (0, 1):
        run.add(rank, [result])
        run.wait(5)
    page = held_still(run)
    assert page.text == "42\n" and page.outputs[-1]["output_type"] == "execute_result"


def test_a_display_is_still_updated_once_it_has_merged():
    run = Run(2, in_place=True)
    for rank in (0, 1):
        run.add(rank, [shown("a", f"id{rank}")])
        run.wait(1)
    for text in ("b", "c"):
        for rank in (0, 1):
            run.add(rank, [shown(text, f"id{rank}", "update_display_data")])
        run.wait(1)
        assert run.page.text == f"{text}\n"
        run.finish()


def test_a_long_log_takes_few_outputs():
    run = Run(2, in_place=True)
    for at in range(0, 5000, 50):
        run.add(0, printed(*map(str, range(at, at + 50))))
        run.wait(1)
    page = held_still(run)
    assert lines_of(page) == [f"[rank 0] {n}" for n in range(5000)] and len(page.outputs) <= 11
    heights = {}  # a page draws each output by itself, so none may shrink
    for content in (
        message["content"] for message in page.messages if "data" in message["content"]
    ):
        name, lines = content["transient"]["display_id"], content["data"]["text/plain"].count("\n")
        assert lines >= heights.get(name, 0)
        heights[name] = lines


@pytest.mark.parametrize("lines", [2000, 50_000])
def test_a_burst_keeps_its_place_and_both_its_ends(lines):
    run, text = Run(2, limit=100_000, in_place=True), "".join(f"{n}\n" for n in range(lines))
    for rank in (0, 1):
        run.add(
            rank, [Printed("stdout", text), Display("execute_result", {"text/plain": "end"}, {})]
        )
        run.wait(0.3)
    run.wait(2)
    assert lines_of(run.page)[:3] == ["0", "1", "2"]
    shown_lines = lines_of(held_still(run))
    assert shown_lines[:2] == ["0", "1"] and shown_lines[-2:] == [str(lines - 1), "end"]
    assert shown_lines.count("[gap]") == (lines > 2000) and len(run.page.stdout) <= 100_000


def test_a_clearing_waits_for_the_answer_to_a_prompt():
    run = Run(2, in_place=True)
    run.output.is_asking = True
    run.add(1, [Clear(True), *printed("next")])
    run.wait(1)
    assert not run.page.messages
    run.output.is_asking = False
    run.wait(0)
    assert run.page.text == "[rank 1] next\n"


def bar(done, postfix=""):
    text = f"\rtrain: {done * 5:3}%|{'#' * done:20}| {done}/20 [00:0{done % 7}<00:01, 9.{done}it/s{postfix}]"
    return [Write("stderr", text), *[Write("stderr", "\n")] * (done == 20)]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("own_loss", [False, True])
def test_progress_bars_never_shrink_the_cell_and_end_in_rank_order(seed, own_loss):
    run, chance = Run(4, in_place=True), random.Random(seed)
    for epoch in range(2):
        done = [0] * 4
        while behind := [rank for rank in range(4) if done[rank] < 20]:
            rank = chance.choice(behind)
            done[rank] += 1
            run.add(
                rank, bar(done[rank], f", loss={rank + epoch / 10}" * (own_loss and done[rank] > 5))
            )
            run.wait(0.05)
    live = run.page.text
    assert live.count("\n") == (8 if own_loss else 2) == held_still(run).text.count("\n")
    for text in (live, run.page.text):
        assert re.findall(r"\[rank (\d)\]", text) == list("01230123") * own_loss


def nested(text):
    return [Write("stderr", part) for part in ("\x1b[1B", text, "\x1b[1A")]


@pytest.mark.parametrize("seed", range(10))
def test_nested_bars_are_two_lines_below_the_prints(seed):
    script = bar(0)
    for epoch in range(8):
        script += [event for done in range(0, 20, 5) for event in nested(bar(done)[0].text)]
        script += [*nested("\r" + " " * 60), *printed(f"epoch {epoch}"), *bar(epoch + 1)]
    script += nested(bar(0)[0].text)
    run, chance, queues = (
        Run(4, in_place=True),
        random.Random(seed),
        [list(script) for _ in range(4)],
    )
    while any(queues):
        rank = chance.choice([rank for rank in range(4) if queues[rank]])
        run.add(rank, [queues[rank].pop(0)])
        run.wait(0.02)
    run.wait(1)
    for page in (run.page, held_still(run), settled(*[script] * 4)):
        assert [line[:7] for line in lines_of(page)] == [
            *(f"epoch {epoch}" for epoch in range(8)),
            *("train: ",) * 2,
        ]


def test_a_finished_bar_comes_after_the_log_that_ran_beside_it():
    log = [event for done in range(20) for event in (*bar(done), *printed(f"loss {done}"))]
    page = settled([*log, *bar(20, ", a")], [*bar(0), *bar(20, ", b")])
    assert [line[9:14] for line in lines_of(page)] == ["loss "] * 20 + ["train"] * 2
