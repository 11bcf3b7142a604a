import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import IMPORTS, Kernel, alive, until_exists, wait_for

from ddpkernel.compat import clients

DRAWS = """
import random, numpy
draws = [None] * world_size
dist.all_gather_object(draws, (torch.rand(1).item(), numpy.random.rand(), random.random()))
[len(set(column)) for column in zip(*draws)]
"""


@pytest.fixture(scope="module")
def restartable():
    with Kernel() as kernel:
        yield kernel


def test_start_and_restart():
    with Kernel(DDPKERNEL_RANKS="many") as kernel:
        assert "DDPKERNEL_RANKS is 'many'" in kernel.fail("1", "UsageError").reply["evalue"]
        assert kernel.run("%ddp start -n 3\nx = 1\nworld_size").text == "3\n"
        for again in ("%ddp start -n 3", "%ddp start", "%ddp start --backend gloo"):
            assert kernel.run(again + "\nx").text == "1\n"
        assert "%ddp restart" in kernel.fail("%ddp start -n 2", "UsageError").reply["evalue"]
        assert kernel.run("x, world_size").text == "(1, 3)\n"
        pids = kernel.run("import os; print(os.getpid())").stdout.split()[2::3]
        old = [psutil.Process(int(pid)) for pid in pids]
        assert kernel.run("%ddp restart\n'x' in dir(), world_size").text == "(False, 3)\n"
        assert len(old) == 3 and not alive(old)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_draw_their_own_numbers(restartable, method):
    restartable.run(f"%ddp restart -n 2 --start-method {method}\n{IMPORTS}")
    assert restartable.run(DRAWS).text == "[2, 2, 2]\n"
    assert restartable.run("'zygote' in sys.orig_argv[2]").text == f"{method == 'fork'}\n"


def test_each_rank_leads_a_session_as_under_torchrun(restartable):
    assert restartable.run("import os; os.getsid(0) == os.getpid()").text == "True\n"


def test_a_lone_rank_keeps_its_threads(restartable):
    restartable.run(f"%ddp restart -n 1 --start-method fork\n{IMPORTS}")
    assert restartable.run("world_size, 'OMP_NUM_THREADS' in os.environ").text == "(1, False)\n"
    restartable.check_group()


def test_the_order_of_settings(tmp_path):
    config = {"ranks": 5, "backend": "nccl", "output_limit": 1000, "start_method": "odd"}
    (tmp_path / "ddpkernel_config.json").write_text(json.dumps({"DDPKernel": config}))
    flags = ["--name", "mine", "-n", "4", "--backend", "gloo", "--start-method", "spawn"]
    subprocess.run([sys.executable, "-m", "ddpkernel", "install", "--user", *flags], check=True)
    environment = {"JUPYTER_CONFIG_DIR": str(tmp_path), "DDPKERNEL_START_METHOD": "fork"}
    with Kernel(3, name="mine", **environment) as kernel:
        cell = kernel.run(
            "%ddp start -n 2\nimport sys; print(world_size, 'zygote' in sys.orig_argv[2], 'x' * 5000)"
        )
    assert cell.stdout.startswith("2 True xxx") and len(cell.stdout) <= 1000


def test_kernels_side_by_side(tmp_path):
    (tmp_path / "random.py").write_text("raise RuntimeError('a file beside the notebook')")
    inherited = {"RANK": "7", "WORLD_SIZE": "9", "MASTER_ADDR": "127.0.0.9", "MASTER_PORT": "1"}
    with Kernel(2, cwd=tmp_path, **inherited) as one, Kernel(3, **inherited) as other:
        code = IMPORTS + "\ndist.init_process_group(); t = torch.ones(1); dist.all_reduce(t); t"
        cells = one.submit(code), other.submit(code)
        assert one.finish(cells[0]).text == "tensor([2.])\n"
        assert other.finish(cells[1]).text == "tensor([3.])\n"


@pytest.mark.parametrize("broken", ["import", "rank"])
def test_a_failed_start_says_why_and_can_be_tried_again(tmp_path, broken):
    if broken == "import":
        culprit, environment = tmp_path / "torch.py", {"PYTHONPATH": str(tmp_path)}
    else:
        culprit = tmp_path / "profile_default" / "startup" / "boom.py"
        culprit.parent.mkdir(parents=True)
        environment = {"IPYTHONDIR": str(tmp_path)}
    culprit.write_text("import os; os.write(2, b'libfoo is missing\\n'); os._exit(3)")
    with Kernel(**environment) as kernel:
        assert "libfoo is missing" in kernel.fail("1", "RankDied").reply["evalue"]
        culprit.unlink()
        assert kernel.run("world_size").text == "2\n"


BLOCKED = """
import subprocess
workers = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)
signal.signal(signal.SIGINT, signal.SIG_IGN); signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.barrier(); print('blocked')
import ctypes
dist.barrier() if rank else ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.parametrize(
    "how", ["shutdown", "restart", "kill", pytest.param("kill group", marks=pytest.mark.extended)]
)
def test_nothing_outlives_the_kernel(how, tmp_path):
    with Kernel(TMPDIR=str(tmp_path)) as kernel:
        kernel.run(IMPORTS)
        cell = kernel.submit(BLOCKED)
        kernel.until(lambda: "blocked" in cell.text)
        processes = kernel.processes()
        assert len(processes) >= 10
        [directory] = tmp_path.glob("ddpkernel-*")
        if how == "shutdown":
            kernel.client.shutdown()
        elif how == "restart":
            kernel.manager.restart_kernel()
        else:
            (os.kill if how == "kill" else os.killpg)(processes[0].pid, signal.SIGKILL)
        wait_for(lambda: not alive(processes) and not directory.exists(), seconds=5)


def test_open_files_are_flushed_at_shutdown_however_slow_the_exit_handlers(tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run("log = open(f'{rank}.log', 'w'); log.write('kept')")
        kernel.run("import atexit, time; rank and atexit.register(time.sleep, 600)")
    assert [path.read_text() for path in sorted(tmp_path.glob("*.log"))] == ["kept", "kept"]


@pytest.mark.parametrize("service", ["host.agent", "cluster.controller", "rank.zygote"])
def test_a_killed_service_never_hangs_the_kernel(restartable, service, tmp_path):
    kernel = restartable
    kernel.run(f"%ddp restart -n 2 --start-method fork\n{IMPORTS}")
    processes = kernel.processes()
    victim = min(
        (p for p in processes if service in " ".join(p.cmdline())),
        key=lambda p: p.create_time(),
    )
    cell = kernel.submit(f"print('asleep')\n{until_exists(tmp_path / 'killed')}")
    kernel.until(lambda: "asleep" in cell.text)
    victim.kill()
    if service == "rank.zygote":  # ranks don't depend on it
        (tmp_path / "killed").touch()
        assert kernel.finish(cell).reply["status"] == "ok"
        kernel.fail("if rank: os._exit(1)", "RankDied")
        kernel.run("%ddp restart")
    else:
        assert "All variables are lost" in kernel.failed(cell, "RankDied").traceback
        wait_for(lambda: {p.name() for p in alive(processes[1:])} == {"sh"})  # it removes files
    kernel.run(IMPORTS)
    kernel.check_group()


def test_an_interrupt_during_start_up_leaves_the_kernel_usable():
    with Kernel(DDPKERNEL_START_METHOD="spawn") as kernel:
        cell = kernel.submit("x = 1")
        kernel.until(lambda: "Starting" in cell.text)
        kernel.interrupt()
        kernel.failed(cell, "KeyboardInterrupt")
        assert kernel.run("%ddp start --start-method fork\n'x' in dir()").text == "False\n"


def test_another_local_user_finds_nothing_open(tmp_path):
    with Kernel(encryption="required", TMPDIR=str(tmp_path)) as kernel:
        store = int(kernel.run(IMPORTS + "\nprint(os.environ['MASTER_PORT'])").stdout)
        connections = {
            p: (getattr(p, "net_connections", None) or p.connections)() for p in kernel.processes()
        }
        listeners = {
            c.laddr: p for p, cs in connections.items() for c in cs if c.status == "LISTEN"
        }
        assert {address.ip for address in listeners} == {"127.0.0.1"}
        assert store in {address.port for address in listeners}
        [directory] = Path(tmp_path).glob("ddpkernel-*")
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        # The ranks' own listeners are gloo's and the store's. Every other must demand a key.
        zeromq = [a.port for a, p in listeners.items() if "zygote" not in " ".join(p.cmdline())]
        if not clients.encryption():  # an older client can't encrypt its own connection
            zeromq = set(zeromq) - set(kernel.manager.ports)
        assert {security_mechanism(port) for port in zeromq} == {b"CURVE"}


def security_mechanism(port):
    """From ZeroMQ's greeting."""
    with socket.create_connection(("127.0.0.1", port), timeout=10) as plain:
        plain.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        return plain.makefile("rb").read(32)[12:].rstrip(b"\0")
