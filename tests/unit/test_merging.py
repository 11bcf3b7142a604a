import json
import re
from datetime import datetime

import pytest
from floods import share_of_rate_limits
from hypothesis import given, settings
from hypothesis import strategies as st
from outputs import Run, events, printed, settled, shown, shuffled

from ddpkernel.output.merge import merge
from ddpkernel.output.pacing import Pacer
from ddpkernel.output.transcript import Transcript
from ddpkernel.output.units import Message, Text, units_of
from ddpkernel.protocol.event_buffer import TEXT, EventReader, encode_event
from ddpkernel.protocol.events import (
    RawWrite,
    Warned,
    Write,
)
from ddpkernel.protocol.ranksets import parse_ranks
from ddpkernel.protocol.torch_logs import extract_warnings


@given(
    st.lists(st.lists(events, max_size=12), min_size=1, max_size=4),
    st.integers(),
    st.sampled_from([20, 10**6]),
)
def test_no_arrival_order_changes_the_settled_form(ranks, seed, limit):
    expected = settled(*ranks, live=False, limit=limit)
    assert shuffled(ranks, seed, limit=limit).outputs == expected.outputs
    assert not any(message["msg_type"] == "clear_output" for message in expected.messages)


lines = st.lists(
    st.lists(st.sampled_from(["a", "b", "c", "a\nb", "", "d\n"]), max_size=10),
    min_size=1,
    max_size=5,
)


@given(lines, st.integers(), st.booleans())
def test_each_ranks_output_can_be_read_back_whole_and_in_order(ranks, seed, in_place):
    page = shuffled([printed(*texts) for texts in ranks], seed, in_place=in_place)
    read = [""] * len(ranks)
    for line in re.sub("(?m)^ \n", "", page.stdout).splitlines(keepends=True):
        spec, text = re.fullmatch(r"(?:\[ranks? (\S+)\] )?(.*)", line, re.DOTALL).groups()
        for rank in parse_ranks(spec or "all", len(ranks)):
            read[rank] += text
    assert read == ["".join(text + "\n" for text in texts) for texts in ranks]


@given(
    st.lists(st.lists(st.sampled_from("abc"), max_size=8), min_size=1, max_size=5),
    st.integers(0, 8),
)
def test_a_line_that_all_ranks_print_once_shows_once(ranks, at):
    units = {
        r: [Text("stdout", t) for t in (*ts[:at], "all", *ts[at:])] for r, ts in enumerate(ranks)
    }
    for rank, sequence in units.items():  # what surrounds it is each rank's own
        units[rank] = [
            u if u.text == "all" else Text("stdout", f"{u.text}{rank}") for u in sequence
        ]
    assert [e.ranks for e in merge(units) if e.unit.text == "all"] == [tuple(range(len(ranks)))]


def test_one_print_stays_whole():
    def rank(value):
        return [Write("stdout", text) for text in ("header\n", " ", value, "\n")]

    assert settled(rank("1"), rank("2")).stdout == (
        "[rank 0] header\n[rank 0]  1\n[rank 1] header\n[rank 1]  2\n"
    )


def test_lines_go_step_by_step():
    page = settled(printed("a0", "b0", "end"), printed("a1", "b1", "end"))
    assert page.stdout == "[rank 0] a0\n[rank 1] a1\n[rank 0] b0\n[rank 1] b1\nend\n"


def test_which_pipe_was_read_first_does_not_matter():
    out, err, warning = (
        RawWrite("stdout", "o\n"),
        RawWrite("stderr", "e\n"),
        Warned("W", "w", "", True),
    )
    assert settled([warning, err, out]).outputs == settled([out, err, warning]).outputs


def test_a_warning_shows_once_wherever_it_was_raised():
    warning = Warned("UserWarning", "w")
    page = settled([warning, *printed("a"), warning], [*printed("a"), warning])
    assert page.stderr == "[ranks 0-1] UserWarning: w\n"


def test_a_progress_bar_keeps_its_last_state():
    bar = [
        Write("stderr", "\r 10%"),
        *printed("log"),
        Write("stderr", "\r"),
        Write("stderr", "100"),
        Write("stderr", "%\n"),
    ]
    assert settled(bar, bar).text == "log\n100%\n"


def test_past_eight_results_fold_and_stay_text():
    page = settled(*([shown(f"<b>{rank}")] for rank in range(11)))
    assert len(page.outputs) == 9
    assert page.text.splitlines() == [f"[rank {rank}] <b>{rank}" for rank in range(11)]
    assert "3 more, from ranks 8-10" in page.data[8]["text/html"]
    assert "<b>" not in page.data[8]["text/html"]


def test_output_is_live_even_if_other_ranks_are_silent():
    run = Run(2)
    run.add(1, [*printed("done"), Write("stdout", "half")])
    run.wait(0.15)
    assert run.page.text == "[rank 1] done\n[rank 1] half\n"


def test_a_note_leaves_no_trace():
    run = Run(2)
    run.output.set_note("waiting")
    run.wait(0)
    assert run.page.text == ""
    run.wait(0.2)
    assert run.page.text == "waiting\n"
    assert run.finish().outputs == []


@pytest.mark.parametrize("size", [1, 3])
def test_the_limit_keeps_head_tail_and_displays_and_spills_everything(size):
    run = Run(size, limit=2000)
    for rank in range(size):
        run.add(rank, printed(*(f"{rank}:{i}" for i in range(500))))
        run.add(rank, [shown("plot")])
        run.add(rank, printed(*(f"{rank}:{i}" for i in range(500, 1000))))
    page = run.finish()
    assert 1900 < len(json.dumps(page.stdout)) - 2 <= 2000
    assert re.search(rf"0:0\n.*\[gap\]\nplot\n.*{size - 1}:999\n$", page.text, re.DOTALL)
    assert run.spilled == {r: "".join(f"{r}:{i}\n" for i in range(1000)) for r in range(size)}


def test_streams_that_take_turns_without_end_keep_both_ends_and_spill_everything():
    run, numbers = Run(1, live=False), [str(n) for n in range(20_002)]
    run.add(0, [e for n in numbers for e in printed(n, stream=("stdout", "stderr")[int(n) % 2])])
    shown = run.finish().text.split()
    assert sorted(shown) == sorted([*numbers[:10_000], "[gap]", *numbers[-10_000:]])
    assert run.spilled[0].split() == numbers


def test_one_huge_line_is_clipped_too():
    page = settled(printed("<" + "\u00e9" * 300_000 + ">"), limit=10_000)
    assert 9900 < len(page.stdout.encode()) <= 10_000
    assert page.stdout.startswith("<") and page.stdout.endswith(">\n")


def test_a_torn_event_costs_only_itself():
    first, last = Write("stdout", "a"), Write("stdout", "\udc80")
    data = encode_event(first) + encode_event(first)[:-5] + encode_event(last)
    reader = EventReader()
    read = [event for at in range(0, len(data), 3) for event in reader.feed(data[at : at + 3])]
    assert read == [first, Write("stdout", "\\udc80")]


@pytest.mark.parametrize("head", ["[rank0]:[W1225 02:51:36.555140576 ", "[W105 02:51:36.5 ", "[W "])
def test_cpp_warnings_are_found(head):
    text = f"before\n{head}reducer.cpp:1529] Warning: one\ntwo (function operator())\nafter\n"
    assert extract_warnings(text.encode()) == (
        b"before\nafter\n",
        [Warned("UserWarning", "one\ntwo", "reducer.cpp:1529", native=True)],
    )


def test_other_log_lines_stay():
    text = b"[E1225 02:51:36.5 a.cpp:1] bad\n[Warn] mine\n"
    assert extract_warnings(text) == (text, [])


_WRITES = st.builds(
    Write,
    st.sampled_from(["stdout"] * 30 + ["stderr"]),
    st.sampled_from(["\n"] * 20 + ["a", "bb", " ", ""] * 8 + ["c\n", "d\ne", "\rf"]),
)


@given(st.lists(st.lists(_WRITES, min_size=1), max_size=4), st.integers(4, 40))
def test_writes_mean_the_same_together_as_one_by_one(batches, limit):
    together, singly = Transcript(limit), Transcript(limit)
    for batch in batches:
        records = b"".join(TEXT[write.stream] % write.text.encode() for write in batch)
        parts = [part for event in EventReader().feed(records) for part in together.add(event)]
        assert units_of(parts) == [unit for write in batch for unit in singly.add(write)]
    assert together.close() == singly.close() and together.units() == singly.units()
    assert together.record.take_spill(final=True) == singly.record.take_spill(final=True)


def test_past_the_most_outputs_text_is_joined_and_displays_are_counted():
    events = []
    for number in range(2000):
        events += [*printed(f"out {number}"), *printed("err", stream="stderr"), shown(str(number))]
    page = settled(events)
    assert len(page.outputs) == 1202 and page.data[-1] == {"text/plain": "1999"}
    assert page.stdout.split()[1::2] == [str(number) for number in range(2000)]
    assert f"so {2000 - len(page.data)} are left out" in page.stderr


def test_endless_displays_and_warnings_are_not_all_kept():
    page = settled(
        [shown(str(n)) for n in range(5001)] + [Warned("W", str(n)) for n in range(2000)]
    )
    assert "A cell keeps 5,000 displays" in page.stderr and page.data[-1]["text/plain"] == "4999"
    assert page.stderr.count("W: ") == 999 and "A cell shows 1,000 warnings" in page.stderr


@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 300_000), st.floats(0, 2)), max_size=5)
)
@settings(max_examples=15)
def test_the_pacer_keeps_order_and_stays_under_the_servers_limits(bursts):
    pacer, given_, sent, now = Pacer(), [], [], 0.0

    def wait(seconds):
        nonlocal now
        now += seconds
        date = datetime.fromtimestamp(1e9 + now)
        sent.extend(
            {"header": {"date": date}, "msg_type": k, "content": c} for k, c in pacer.take(now)
        )

    for count, size, seconds in bursts:
        messages = [Message("display_data", {"n": n}) for n in range(count)]
        messages.append(Message("stream", {"name": "stdout", "text": "\0" * size}))
        pacer.add(messages)
        given_ += messages
        wait(seconds)
    while pacer.waiting:
        wait(0.5)
    assert [message["content"] for message in sent] == [message.content for message in given_]
    assert share_of_rate_limits(sent) < 1


def test_a_failed_gpu_is_told_of_once_and_other_errors_of_nccl_stay():
    stack = b"Exception raised from query at CUDAEvent.h:111 (most recent call first):\nframe #0: a\nframe #1: b\n\n"
    asserts = b"".join(
        b"/pytorch/Loss.cu:250: nll_loss: block: [0,0,0], thread: [%d,0,0] Assertion `t >= 0` failed.\n"
        % n
        for n in range(3)
    )
    watchdog = b"[rank1]:[E1230 03:02:49.7 PG.cpp:2192] [Rank 1] Process group watchdog thread terminated with exception: CUDA error: device-side assert triggered\nmore\n\n"
    failed = b"[rank1]:[E1230 03:07:21.2 PG.cpp:657] Collective raised the following async exception: NCCL error: unhandled system error\nncclSystemError: x\nLast error:\n%s\n"
    left, [warning] = extract_warnings(
        b"a\n" + asserts + watchdog + stack + failed % b"" + stack + b"b\n"
    )
    assert (left, warning.message) == (b"a\nb\n", "On the GPU: Assertion `t >= 0` failed.")
    assert extract_warnings(real := failed % b"socket closed" + stack) == (real, [])
