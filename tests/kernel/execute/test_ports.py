"""A kernel's ports are chosen before it starts, and others may ask for them in between."""

import json
import socket

import pytest
from harness import Kernel
from jupyter_client import KernelManager
from notebook_runs import attempt, write

from ddpkernel.ports import Reservations

# Takes what it can of the kernel's ports, inside the kernel's process so that it is never late.
RIVAL = """
import contextlib, json, pathlib, socket, sys
taken = []
def take():
    given = json.load(open(sys.orig_argv[sys.orig_argv.index('-f') + 1]))
    ports = [port for name, port in given.items() if name.endswith('_port')]
    for port in ports:
        with contextlib.suppress(OSError):
            rival = socket.socket(); rival.bind((given['ip'], port)); rival.listen(); taken.append(rival)
    pathlib.Path(__file__).with_name('taken').write_text(f'{len(taken)} of {len(ports)}')
if sys.orig_argv[1:4] == ['-m', 'ddpkernel', 'kernel']:
    """
AT_ONCE = "take()"
AT_THE_FIRST_SLOW_IMPORT = (
    "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'zmq' and take())"
)


def test_a_held_port_goes_to_nobody_who_asks_for_any():
    def any_port():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    with Reservations() as reservations:
        held = {reservations.hold("127.0.0.1") for _ in range(100)}
        assert len(held) == 100 and held.isdisjoint(any_port() for _ in range(3000))


def test_the_kernel_holds_its_ports_before_it_loads_anything(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RIVAL + AT_THE_FIRST_SLOW_IMPORT)
    with Kernel(manager=KernelManager(kernel_name="ddpkernel"), PYTHONPATH=str(tmp_path)):
        assert (tmp_path / "taken").read_text() == "0 of 5"


def test_the_runner_never_lets_go_of_them(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RIVAL + AT_ONCE)
    write(tmp_path / "n.ipynb", "%ddp help")
    status, said = attempt("ddpkernel", "run", "n.ipynb", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert status == 0, said
    assert (tmp_path / "taken").read_text() == "0 of 5"


def test_a_port_that_was_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        port = rival.getsockname()[1]
        ports = {f"{name}_port": 0 for name in ("shell", "iopub", "stdin", "control")}
        given = {"ip": "127.0.0.1", "transport": "tcp", "hb_port": port, **ports}
        (tmp_path / "kernel.json").write_text(json.dumps(given))
        status, said = attempt("ddpkernel", "kernel", "-f", "kernel.json", cwd=tmp_path)
    assert status == 2 and f"port {port} for the kernel, but another process has taken it" in said


def test_a_kernel_that_dies_at_once_fails_its_notebook_and_no_more(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RIVAL + "import os; os._exit(1)")
    write(tmp_path / "n.ipynb", "1")
    status, said = attempt("ddpkernel", "run", "n.ipynb", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert status == 1 and "the kernel failed" in said and said.endswith("\n1 failed\n")


@pytest.mark.parametrize("text", ["{broken", "[]", '{"shell_port": "x"}', '{"hb_port": 99999}'])
def test_a_broken_connection_file_is_named(tmp_path, text):
    (tmp_path / "kernel.json").write_text(text)
    status, said = attempt("ddpkernel", "kernel", "-f", "kernel.json", cwd=tmp_path)
    assert status == 2 and said.startswith(
        "ddpkernel: The connection file kernel.json can't be read"
    )


TWO_THREADS = """
import threading, zmq
users, get = {}, zmq.Socket.get
def noting(socket, option):
    if option == zmq.EVENTS:  # which makes libzmq process the socket's commands
        threads = users.setdefault(socket.underlying, [])
        if threads[-1:] != [name := threading.current_thread().name]:
            threads.append(name)
            if threads.count(name) > 1: print(threads, file=open(REPORT, 'a'), flush=True)
    return get(socket, option)
zmq.Socket.get = noting
"""


def test_no_thread_uses_a_socket_that_it_has_handed_to_another(tmp_path):
    (report := tmp_path / "report").touch()
    (tmp_path / "sitecustomize.py").write_text(f"REPORT = {str(report)!r}{TWO_THREADS}")
    with Kernel(2, PYTHONPATH=str(tmp_path)) as kernel:
        kernel.run("import sitecustomize; assert sitecustomize.users\n%ddp stacks")
    assert report.read_text() == ""


SLOW_CONTROL = """
import time
from ipykernel.iostream import IOPubThread
send = IOPubThread.send_multipart
def late(iopub, parts, *args, **kwargs):
    if all(word in b''.join(parts) for word in (b'shutdown_request', b'idle')):
        time.sleep(1); print('open' if iopub.thread.is_alive() else 'closed', file=open(REPORT, 'a'), flush=True)
    return send(iopub, parts, *args, **kwargs)
IOPubThread.send_multipart = late
"""


def test_a_shutdown_closes_no_socket_that_the_control_thread_still_uses(tmp_path):
    report = tmp_path / "report"
    (tmp_path / "sitecustomize.py").write_text(f"REPORT = {str(report)!r}{SLOW_CONTROL}")
    with Kernel(1, PYTHONPATH=str(tmp_path)):
        pass
    assert report.read_text() == "open\n"
