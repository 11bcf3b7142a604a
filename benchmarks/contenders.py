"""ddpkernel and its peers, each brought as far as a working gloo group, on loopback."""

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import Kernel, clean_environment
from jupyter_client import KernelManager

# jupyter-distributed is kept apart, since it would take over every kernel of a JupyterLab.
PEERS = Path(sys.prefix, "peers")
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
IMPORT = "import os, torch, torch.distributed as dist\n"
COLLECTIVE = "dist.all_reduce(torch.ones(1))"


class Notebook:
    """Jupyter's own connection is left unencrypted for all, as it is by default."""

    prefix = ""

    def __init__(self, ranks):
        self.ranks = ranks

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self.directory = self._stack.enter_context(tempfile.TemporaryDirectory())
        self.kernel = self._stack.enter_context(self.launch())
        self.join()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def start(self, manager, **more):
        environment = {**ENVIRONMENT, "IPYTHONDIR": self.directory, **more}
        # Or each would warn that it is unencrypted.
        manager.start_kernel = partial(manager.start_kernel, stderr=subprocess.DEVNULL)
        return Kernel(manager=manager, TMPDIR=self.directory, **environment)

    def join(self):
        pass

    def init(self, rank):
        store = f"file://{self.directory}/store"
        return f"dist.init_process_group('gloo', {store!r}, rank={rank}, world_size={self.ranks})\n"

    def seconds(self, code, patience=600):
        began = time.perf_counter()
        cell = self.kernel.finish(self.kernel.submit(self.prefix + code), patience)
        assert cell.reply["status"] == "ok", cell.traceback
        return time.perf_counter() - began


class Ours(Notebook):
    name = "ddpkernel"

    def launch(self):
        return self.start(KernelManager(kernel_name="ddpkernel"), DDPKERNEL_RANKS=str(self.ranks))

    def join(self):
        self.seconds(IMPORT + COLLECTIVE)


class Plain(Notebook):
    name = "a plain kernel"

    def launch(self):
        return self.start(KernelManager(kernel_name="python3"))


class Ipyparallel(Plain):
    name = "ipyparallel"

    def join(self):
        self.seconds(
            "import ipyparallel as ipp\n"
            f"client = ipp.Cluster(n={self.ranks}).start_and_connect_sync()\n"
            "client[:].scatter('rank', client.ids, flatten=True, block=True)"
        )
        self._stack.callback(self.kernel.run, "client.cluster.stop_cluster_sync()")
        self.prefix = "%%px\n"
        self.seconds(IMPORT + self.init("rank") + COLLECTIVE)


class JupyterDistributed(Notebook):
    """Launched as its server extension would, with the comm that its front end opens."""

    name = "jupyter-distributed"

    def launch(self):
        manager = KernelManager(kernel_name="python3")
        manager.kernel_spec.argv[1:3] = ["-m", "jupyter_distributed.kernel"]
        size = str(self.ranks)
        return self.start(manager, PYTHONPATH=str(PEERS), JUPYTER_DISTRIBUTED_WORLD_SIZE=size)

    def join(self):
        client = self.kernel.client
        comm = {"comm_id": "bench", "target_name": "jupyter.distributed.rank_updates", "data": {}}
        client.shell_channel.send(client.session.msg("comm_open", comm))
        self.seconds(IMPORT + "rank = int(os.environ['RANK'])\n" + self.init("rank") + COLLECTIVE)


def torchrun(ranks, code, **variables):
    """The first line that a rank printed, and the seconds from launch to that and to the exit."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(f"{IMPORT}dist.init_process_group('gloo'); rank = dist.get_rank()\n{code}\n")
        script.write("dist.destroy_process_group()")
        script.flush()
        command = ["torchrun", "--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1"]
        command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", script.name]
        began = time.perf_counter()
        with subprocess.Popen(
            command,
            env=clean_environment(PYTHONUNBUFFERED="1", **ENVIRONMENT, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            line, printed = process.stdout.readline(), time.perf_counter() - began
            process.stdout.read()
        return line.decode(), printed, time.perf_counter() - began
