import importlib.metadata
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
from harness import IMPORTS, alive, wait_for
from sites import ADDRESSES, lacking


@pytest.fixture(scope="module")
def running(ssh):
    with ssh.kernel(OMP_NUM_THREADS="1", KEPT="a b", WANDB_X="1", SECRET="no") as kernel:
        (ssh.work / "host file").write_text("\ufeffa slots=2 # two\r\nsecond slots=1\r\n")
        kernel.run(
            '%ddp start --hostfile "host file" --host-timeout 4 --env KEPT,WANDB_*,"ODD=$(id),x"'
        )
        yield kernel


@pytest.fixture
def kernel(running, ssh):
    running.run(IMPORTS + "\nkept = rank")
    yield running
    ssh.link("b", "up")
    ssh.isolate("off")


def remote_processes(kernel):
    """Each rank's agent, and all below it."""
    pids = kernel.run("import os; print(os.getppid())").stdout
    agents = [psutil.Process(int(line.split()[-1])) for line in pids.splitlines()]
    return [process for agent in agents for process in (agent, *agent.children(recursive=True))]


def test_hosts_get_what_was_chosen_and_no_more(kernel, ssh):
    names = ["KEPT", "WANDB_X", "ODD", "SECRET", "MASTER_ADDR"]
    cell = kernel.run(f"print(*map(os.environ.get, {names}), sys.executable, sep='|')")
    assert cell.stdout == f"a b|1|$(id),x|None|{ADDRESSES['a']}|{sys.executable}\n"
    cell = kernel.run("print(os.uname().nodename, os.environ['GLOO_SOCKET_IFNAME'])")
    assert cell.stdout == "[ranks 0-1] a eth-a\n[rank 2] b eth-b\n"
    assert kernel.run("os.path.exists('host file')").text == "False\n"
    assert re.search(r"\n2 +second ", kernel.run("%ddp status").text)


def test_keys_stay_secret_and_every_port_demands_one(kernel, ssh):
    bootstrap = next(ssh.private.glob("ddpkernel-*/run-*/launch-*/*.json"))
    cell = kernel.run(
        "%%rank 0\nspec = get_ipython().kernel._parts._spec\n"
        "print(spec.connection['key'], spec.connection['curve_serverkey'], spec.store.server_key)"
    )
    keys = cell.stdout.split()
    assert json.loads(bootstrap.read_text())["server_key"] in keys
    exposed = [path.read_text() for path in ssh.root.rglob("*.log")]
    for process in (*kernel.processes(), *remote_processes(kernel)):
        exposed += [*process.cmdline(), *process.environ().values()]
    assert not [key for key in keys for text in exposed if key in text]

    ports = set(re.findall(r"0\.0\.0\.0:(\d+)", ssh.shell("front", "ss -ltn"))) - {"2222", "6817"}
    greet = (
        "import socket, sys\nfor port in sys.argv[1:]:\n"
        " s = socket.create_connection(('front', port)); s.sendall(b'\\xff' + bytes(8) + b'\\x7f\\x03')\n"
        " print(s.makefile('rb').read(32)[12:].rstrip(bytes(1)).decode())"
    )
    answers = ssh.shell("c", shlex.join([sys.executable, "-c", greet, *ports])).split()
    assert len(ports) > 5 and set(answers) == {"CURVE"}


def test_a_stopped_rank_is_no_lost_host(kernel):
    """It is stopped for longer than the timeout, which here is the thing under test."""
    cell = kernel.run(
        "if rank == 2: os.system(f'kill -STOP {os.getpid()}; sleep 5; kill -CONT {os.getpid()}')\n"
        "dist.barrier(); kept == rank"
    )
    assert cell.text == "True\n"


def test_a_link_cut_in_the_middle_of_a_cell(kernel, ssh):
    kernel.run("pair = dist.new_group([0, 1])")
    cut_off = [p for p in remote_processes(kernel) if p.environ()["SSH_CONNECTION"].split()[2] == ADDRESSES["b"]]  # fmt: skip
    cell = kernel.submit("print('go')\nwhile True: dist.barrier()")
    kernel.until(lambda: "go" in cell.text)
    ssh.link("b", "down")
    kernel.failed(cell, "RankDied")
    assert cell.reply["evalue"].startswith("rank 2 was lost with host second")
    assert "Variables on ranks 0-1 are kept" in cell.traceback
    wait_for(lambda: cut_off and not alive(cut_off))

    assert kernel.run("%%rank 0-1\ndist.barrier(pair); kept == rank").text == "True\n"
    assert (
        "Without rank 2" in kernel.fail("%%rank 0\ndist.barrier()", "CollectiveDeadlock").traceback
    )
    ssh.shell("front", "ip neighbour flush all")  # or ssh may take longer to fail than it is given
    assert re.search("can't be replaced.*ssh: connect to host b", kernel.fail("kept = None", "RankDied").traceback, re.DOTALL)  # fmt: skip

    ssh.link("b", "up")
    cell = kernel.run("%ddp copy kept --from 1 --to 2\n" + IMPORTS + "\nprint(kept)")
    assert cell.stdout == "[rank 0] 0\n[ranks 1-2] 1\n"
    kernel.check_group()


@pytest.mark.parametrize("ending", ["CollectiveDeadlock", "KeyboardInterrupt"])
def test_hosts_that_lose_each_other_lose_nothing_else(kernel, ssh, ending):
    """An early interrupt starts a repair across the gap, before the gap is known."""
    kernel.run("near, far = dist.new_group([0, 1]), dist.new_group([1, 2])")
    cell = kernel.submit("print('go')\nwhile True: dist.barrier()")
    kernel.until(lambda: "go" in cell.text)
    ssh.isolate("on")
    if ending == "KeyboardInterrupt":
        kernel.interrupt()
    kernel.failed(cell, ending)
    assert "While hosts a and second can't reach each other" in cell.traceback
    assert cell.traceback.endswith("\nVariables are kept.")
    assert kernel.run("rank < 2 and dist.barrier(near); kept == rank").text == "True\n"
    assert (
        "can't reach each other"
        in kernel.fail("rank and dist.barrier(far)", "CollectiveDeadlock").traceback
    )
    assert "Nothing was changed" in kernel.fail("%ddp restart", "RankDied").traceback
    assert "At present, hosts" in kernel.run("%ddp status").text
    ssh.isolate("off")
    wait_for(lambda: "At present, hosts" not in kernel.run("%ddp status").text)
    kernel.run("rank and dist.barrier(far)")
    kernel.check_group()


def test_a_rank_that_dies_behind_a_partition_joins_once_it_has_closed(kernel, ssh):
    kernel.run("near = dist.new_group([0, 1])")
    ssh.isolate("on")
    wait_for(lambda: "At present, hosts" in kernel.run("%ddp status").text)
    code = "rank or dist.barrier(near)\nos._exit(1) if rank == 2 else time.sleep(600)"
    cell = kernel.fail(code, "RankDied")
    assert "could not be repaired" not in cell.traceback
    kernel.run("%%rank 0-1\ndist.barrier(near)")
    ssh.isolate("off")
    wait_for(lambda: "At present, hosts" not in kernel.run("%ddp status").text)
    kernel.run(IMPORTS)
    kernel.check_group()


def test_the_first_host_can_be_lost_between_cells(kernel):
    os.kill(int(kernel.run("%%rank 0\nos.getppid()").text), signal.SIGKILL)
    wait_for(lambda: "lost with host a" in kernel.run("%ddp status").text)
    assert "This cell was not run" in kernel.fail("kept = None", "RankDied").traceback
    kernel.run(
        IMPORTS + "\nassert globals().get('kept') == (2 if rank == 2 else None)\n"
        "dist.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])).add('up', 1)"
    )
    kernel.check_group()


@pytest.mark.parametrize(
    ("hosts", "cause"),
    [
        ("stranger", r"host stranger failed:\n.*Permission denied \(publickey"),
        ("nowhere", "host nowhere failed:\nssh: connect to host 10.77.0.99"),
        ("b --python '/no/$(touch x);py'", r"host b failed:\n.*/no/\$\(touch x\);py: not found"),
        ("b --python '~/no py'", r"host b failed:\n.* /[^~]*no py: not found"),
        ("b --address 10.77.0.4", "host b failed:\nIt can't connect to the kernel at 10.77.0.4"),
    ],
)
def test_a_host_that_fails_to_start_is_named_and_nothing_is_lost(kernel, hosts, cause):
    assert re.search(cause, kernel.fail(f"%ddp restart --hosts {hosts}", "RankDied").traceback)
    assert kernel.run("kept == rank").text == "True\n"


@pytest.mark.parametrize(
    ("package", "text", "cause"),
    [
        ("torch", "raise ImportError('no torch')", "imports torch on host b ended:.*no torch"),
        ("msgspec", "import missing", "host b failed:.*No module named 'missing'.*--python"),
        (
            "sitecustomize",
            "import ddpkernel; ddpkernel.__version__ = '0.0'",
            "host b failed:\nIt has ddpkernel 0.0, and the kernel has",
        ),
    ],
)
def test_a_host_with_the_wrong_packages(kernel, ssh, package, text, cause):
    (ssh.home / package).mkdir()
    (ssh.home / package / f"{package}.py").write_text(text)
    python = ssh.python(f"{package}.sh", "b", f"export PYTHONPATH={ssh.home / package}")
    cell = kernel.fail(f"%ddp restart --hosts b --python {python}", "RankDied")
    assert re.search(cause, cell.traceback, re.DOTALL)


def test_start_refuses_to_discard_variables_for_other_hosts(kernel):
    assert "%ddp restart" in kernel.fail("%ddp start --hosts c", "UsageError").traceback
    kernel.run("%ddp start\nassert kept == rank")


def test_differences_are_named_and_a_killed_kernel_leaves_nothing(ssh):
    (ssh.home / "old/torch-2.0.dist-info").mkdir(parents=True)
    (ssh.home / "old/torch-2.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.0\n")
    backends = importlib.metadata.distribution("torch").read_text("entry_points.txt")
    (ssh.home / "old/torch-2.0.dist-info/entry_points.txt").write_text(backends)
    python = ssh.python("old.sh", "c", f"export PYTHONPATH={ssh.home}/old")
    (ssh.private / "here").mkdir()
    with ssh.kernel(cwd=ssh.private / "here", OMP_NUM_THREADS="1") as kernel:
        cell = kernel.run(f"%ddp start --hosts localhost,c -n 2 --python {python}\n" + IMPORTS)
        assert "On host c, torch is 2.0, and the kernel's is" in cell.stderr
        assert f"On host c, there is no {ssh.private}/here, so ranks start in" in cell.stderr
        assert kernel.run("%%rank 0\nos.environ['GLOO_SOCKET_IFNAME']").text == "'lan'\n"
        kernel.check_group()
        processes = [*kernel.processes(), *remote_processes(kernel)]
        cell = kernel.submit("print('go'); import ctypes; ctypes.PyDLL(None).sleep(600)")
        kernel.until(lambda: "go" in cell.text)
        processes[0].kill()
        wait_for(lambda: not alive(processes))


@pytest.mark.skipif(bool(lacking("mpiexec")), reason=lacking("mpiexec"))
def test_mpi_is_chosen_and_set_up_in_the_config_file(ssh, tmp_path):
    version = subprocess.run(["mpiexec", "--version"], capture_output=True, text=True).stdout
    if "Open" not in version:
        pytest.skip("needs Open MPI")
    (tmp_path / "ddpkernel_config.py").write_text(
        "c.DDPKernel.launcher = 'mpi'; c.DDPKernel.nodes = 2\n"
        "c.MPILauncher.mpi_args = ['--allow-run-as-root', '--host', 'a,b', '--bind-to', 'none']"
    )
    with ssh.kernel(JUPYTER_CONFIG_DIR=str(tmp_path)) as kernel:
        cell = kernel.run(IMPORTS + "\nprint(os.uname().nodename)")
        assert cell.stdout == "[ranks 0-1] a\n[ranks 2-3] b\n"
        kernel.check_group()
        processes = remote_processes(kernel)
    wait_for(lambda: not alive(processes))
