"""A small cluster on this machine: real sshd and Slurm, on hosts made of namespaces.

The kernel gets a namespace too, so no traffic touches the machine's own network.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from harness import Kernel, wait_for
from jupyter_client import KernelManager

ADDRESSES = {"front": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3", "c": "10.77.0.4"}
HOSTS = ("a", "b", "c")
SYSTEM_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
SLURM = """
ClusterName=test
SlurmctldHost=front
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=1
MailProg=/bin/true
GresTypes=gpu
NodeName=a,b,c CPUs=16 Gres=gpu:4
PartitionName=main Nodes=a,b Default=YES
PartitionName=short Nodes=c
PartitionName=closed Nodes=a,b State=DOWN
"""


def lacking(*programs):
    """Why these tests can't run here, if they can't."""
    needed = ("ip", "unshare", "nsenter", "setpriv", *programs)
    if missing := [name for name in needed if not shutil.which(name, path=SYSTEM_PATH)]:
        return f"needs {', '.join(missing)}"
    trial = subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True)
    return "needs root, to make namespaces" if os.geteuid() or trial.returncode else ""


class Site:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="ddp-site-"))
        self.home = self.root / "home"  # shared, as on a Slurm cluster
        self.private = self.root / "private"  # each host has its own
        self.work = self.private / "work's dir"
        for directory in (self.home / ".ssh", self.work):
            directory.mkdir(parents=True)
        self.environment = {
            "HOME": str(self.home),
            "TMPDIR": str(self.private),
            "SLURM_CONF": str(self.root / "slurm.conf"),
        }
        self._holders, self._daemons = {}, []

    def __enter__(self):
        try:
            self._make_hosts()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        # Slurm's steps leave their parents, but not the namespaces that were made here.
        ours = {os.readlink(f"/proc/{holder.pid}/ns/net") for holder in self._holders.values()}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") in ours:
                    process.kill()
        for process in (*self._holders.values(), *self._daemons):
            process.communicate()
        shutil.rmtree(self.root, ignore_errors=True)

    def _make_hosts(self):
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (self.root / "hosts").write_text("127.0.0.1 localhost\n" + names)
        others = Path("/etc/passwd").read_text().partition("\n")[2]
        (self.root / "passwd").write_text(f"root:*:0:0::{self.home}:/bin/sh\n{others}")
        for name in ADDRESSES:
            command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; read _"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert holder.stdout.readline(), "the namespaces could not be made"
            self._holders[name] = holder
            self.shell(
                name,
                f"hostname {name}; ip link set lo up; mount -t tmpfs run /run; mkdir /run/sshd\n"
                f"mount --bind {self.root}/hosts /etc/hosts\n"
                f"mount --bind {self.root}/passwd /etc/passwd",
            )
        self.shell("front", "ip link add lan type bridge; ip link set lan up")
        self.shell("front", f"ip address add {ADDRESSES['front']}/24 dev lan")
        for name in HOSTS:
            self.shell(
                "front",
                f"ip link add to-{name} type veth peer name eth-{name} netns {self._holders[name].pid}\n"
                f"ip link set to-{name} master lan up",
            )
            self.shell(
                name,
                f"ip address add {ADDRESSES[name]}/24 dev eth-{name}; ip link set eth-{name} up\n"
                f'mount -t tmpfs private {self.private}; mkdir "{self.work}"',
            )

    def on(self, name):
        return ["nsenter", "--net", "--mount", "--uts", f"--target={self._holders[name].pid}"]

    def shell(self, name, script):
        done = subprocess.run(
            [*self.on(name), "sh", "-ec", script],
            env={**self.environment, "PATH": SYSTEM_PATH},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _daemon(self, name, program, *arguments):
        command = ["setpriv", "--pdeathsig=KILL", shutil.which(program, path=SYSTEM_PATH)]
        with open(self.root / f"{name}-{program}.log", "w") as log:
            environment = {**self.environment, "PATH": SYSTEM_PATH}
            command = [*self.on(name), *command, *arguments]
            self._daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def start_ssh(self):
        """The hosts take a key, and listen on a port, that only the user's ssh config names."""
        ssh = self.home / ".ssh"
        self.shell("front", f"cd {ssh}; for k in host mine other; do ssh-keygen -qN '' -t ed25519 -f $k; done")  # fmt: skip
        (ssh / "known_hosts").write_text("* " + (ssh / "host.pub").read_text())
        (ssh / "config").write_text(
            f"Host stranger\n HostName b\n IdentityFile {ssh}/other\n"
            "Host second\n HostName b\n"
            "Host nowhere\n HostName 10.77.0.99\n ConnectTimeout 1\n"
            f"Host * !stranger\n IdentityFile {ssh}/mine\n"
            "Host *\n Port 2222\n RequestTTY force\n KexAlgorithms curve25519-sha256\n"
        )
        (self.root / "sshd_config").write_text(
            f"Port 2222\nHostKey {ssh}/host\nAuthorizedKeysFile {ssh}/mine.pub\nStrictModes no\n"
            f"PasswordAuthentication no\nPidFile none\nSetEnv TMPDIR={self.private}\n"
        )
        for name in ADDRESSES:
            self._daemon(name, "sshd", "-D", "-e", "-f", self.root / "sshd_config")
        for name in ADDRESSES:
            wait_for(lambda name=name: ":2222" in self.shell(name, "ss -ltn"))

    def start_slurm(self):
        root = self.root
        (root / "slurm.conf").write_text(SLURM.format(root=root))
        for index in range(4):  # Slurm asks only that they be devices
            os.mknod(root / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-3] Flags=nvidia_gpu_env\n")
        (root / "munge.key").write_bytes(os.urandom(64))
        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("front", "munged", "-Ff", f"--socket={root}/munge.socket", *files)
        wait_for((root / "munge.socket").exists)
        self._daemon("front", "slurmctld", "-D")
        wait_for(lambda: ":6817" in self.shell("front", "ss -ltn"))
        for name in HOSTS:
            self._daemon(name, "slurmd", "-D")
        wait_for(lambda: self.shell("front", "sinfo -hN -o %T").split() == ["idle"] * 5)

    def jobs(self):
        """Of the partitions that tests use one at a time."""
        return self.shell("front", "squeue -h -p main,closed -o %i").split()

    def link(self, name, state):
        """Drops the host's packets without a word, as a dead switch would."""
        self.shell(
            "front", f"ip link set to-{name} {'master lan' if state == 'up' else 'nomaster'}"
        )

    def isolate(self, state):
        """From each other, and not from the kernel."""
        for name in HOSTS:
            self.shell("front", f"ip link set to-{name} type bridge_slave isolated {state}")

    def kernel(self, cwd=None, **environment):
        prefix = [*self.on("front"), "env", f"--chdir={cwd or self.work}"]

        class Manager(KernelManager):
            def format_kernel_cmd(self, *args, **kwargs):
                return [*prefix, *super().format_kernel_cmd(*args, **kwargs)]

        # Sockets in the file system reach into the kernel's namespace.
        sockets = tempfile.mkdtemp(dir=self.root) + "/kernel"
        manager = Manager(kernel_name="ddpkernel", transport="ipc", ip=sockets)
        return Kernel(manager=manager, **{**self.environment, **environment})

    def python(self, name, host, script):
        """An interpreter that differs on one host, where it first runs the script."""
        path = self.home / name
        path.write_text(
            f'#!/bin/sh\nif [ "$(hostname)" = {host} ]; then {script}; fi\nexec {sys.executable} "$@"\n'
        )
        path.chmod(0o755)
        return path
