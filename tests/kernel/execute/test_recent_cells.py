"""What a client that comes later can learn of the cells before it."""

import contextlib
import copy
import re

import pytest
from harness import until_exists
from notebook_runs import attempt

pytestmark = pytest.mark.core


@contextlib.contextmanager
def as_another_client(kernel):
    session = kernel.client.session
    own, session.session = copy.copy(session.session), "another"
    try:
        yield
    finally:
        session.session = own


def test_output_shows_a_cell_again_with_its_error(two):
    failed = two.fail(
        "print(rank); display({'text/html': 'x'}, raw=True); 1 / 0", "ZeroDivisionError"
    )
    count = failed.reply["execution_count"]
    two.run("%ddp status")
    last = two.run("%ddp output")
    two.run("pass")
    for again in (last, two.run(f"%ddp output {count}"), two.run(f"%ddp output [{count}]")):
        assert re.match(rf"Cell {count} failed after .* ago: ZeroDivisionError: div", again.text)
        assert (again.stdout, again.data) == (failed.stdout, failed.data)
        assert again.stderr == "\n".join(failed.reply["traceback"]) + "\n"
    assert "1 / 0" in two.fail("%ddp output 99999", "UsageError").traceback
    assert "the number of a cell" in two.fail("%ddp output x", "UsageError").traceback


def test_another_client_can_look_at_a_running_cell_and_is_told_of_its_failure(two, tmp_path):
    two.run("pass")
    cell = two.submit(f"print('begun')\n{until_exists(tmp_path / 'end')}\nraise KeyError('k')")
    two.until(lambda: "begun" in cell.text)
    own = two.submit("%ddp status")
    with as_another_client(two):
        assert re.fullmatch(
            r"Cell \d+ has been running for .*\nbegun\n", two.run("%ddp output").text
        )
    status, said = attempt("ddpkernel", "status", str(two.processes()[0].pid), cwd=tmp_path)
    assert re.match(
        r"The kernel has pid .*\nCell \d+ finished .*\nCell \d+ has been running for .*\n\n2 ranks",
        said,
    ), status
    (tmp_path / "end").touch()
    assert re.match(r"Cell \d+ failed after .*KeyError: 'k'", two.finish(own).text)
    with as_another_client(two):
        assert "KeyError: 'k'. `%ddp output" in two.run("pass").text
        assert two.run("pass").text == ""
    two.fail("1 / 0", "ZeroDivisionError")
    assert two.run("pass").text == ""


def test_a_pages_cells_are_dropped_until_it_has_seen_the_error(two):
    def send(code):
        return two.send(
            "execute_request", {"code": code, "silent": False}, metadata={"cellId": "c"}
        )

    with as_another_client(two):
        failed = two.finish(send("1 / 0"))
        unaware = send("print('ran')")
        [asked] = [message for message in failed.messages if message["msg_type"] == "comm_open"]
        two.send("comm_close", {"comm_id": asked["content"]["comm_id"], "data": {}})
        aware = send("print('ran')")
    assert two.finish(unaware).reply["status"] == "aborted"
    assert two.finish(aware).stdout == "ran\n"
