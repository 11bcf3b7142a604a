"""Makes an accident at the nth line that a rank runs. The code that it hits holds no trace of it."""

import dis
import glob
import os
import signal
import sys
import time

lines = 0
steps = []  # the count of lines at each optimizer step
HOME = os.getcwd()


def arm(at=None, what="", kernel=0):
    """With no place, it only counts the lines."""
    global lines
    lines, pid = 0, os.getpid()
    steps.clear()

    def on_line(frame, event, _):
        global lines
        if event == "line" and os.getpid() == pid and not leaves_a_with(frame):
            lines += 1
            if lines == at:
                strike(what, kernel)
            elif what == "stop" and at is not None and lines > at:
                time.sleep(0.002)  # or the run might end first
        return on_line

    def on_call(frame, event, _):
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "step" and "/optim/" in file and "lr_sched" not in file:
            steps.append(lines)
        is_users = "ipykernel_" in file or file.startswith((HOME, "<timed"))
        # The kernel asks for lengths too, at times that the clock chooses.
        return on_line if is_users and frame.f_code.co_name != "__len__" else None

    sys.settrace(on_call)


def leaves_a_with(frame):
    """Python comes back to its line for that. An error there would skip __exit__, as none can."""
    code, at = frame.f_code, frame.f_lasti
    name, argument = dis.opname[code.co_code[at]], code.co_code[at + 1]
    is_none = name == "LOAD_CONST" and code.co_consts[argument] is None
    return is_none or name in ("POP_BLOCK", "PUSH_EXC_INFO")


def disarm():
    sys.settrace(None)
    return lines


def strike(what, kernel):
    if what == "error":
        raise ValueError("planted")
    if what == "stop":
        os.kill(kernel, signal.SIGINT)
    else:
        while steps and not glob.glob("ddp-saves/*/[!.]*/save.json"):  # the first is being written
            time.sleep(0.01)
        os.kill(kernel if what == "kernel" else os.getpid(), signal.SIGKILL)
        time.sleep(60)
