"""An agent that a launcher has started: it finds the kernel, and ends when it loses it."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import threading
from typing import Any

import msgspec
import psutil
import zmq
from zmq.utils.monitor import recv_monitor_message

from ddpkernel import __version__
from ddpkernel.host import agent
from ddpkernel.host.reachability import bind_closed_port
from ddpkernel.protocol import hosts
from ddpkernel.protocol.environment import INTERFACE_VARIABLES, host_environment
from ddpkernel.versions import installed_versions

_CONNECT_MILLISECONDS = 3000
# MPI's view of the agent, which libraries would take for the rank.
_OF_THE_AGENT = ("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCAL", "MV2_COMM_WORLD_")


def _read_bootstrap(path: str) -> hosts.Bootstrap:
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        fields = json.load(file)
    if fields["version"] != __version__:
        sys.exit(f"It has ddpkernel {__version__}, and the kernel has {fields['version']}.")
    return msgspec.convert(fields, hosts.Bootstrap)


def _settle_in(bootstrap: hosts.Bootstrap) -> None:
    try:
        os.chdir(bootstrap.directory)
    except OSError:  # the front will say so
        with contextlib.suppress(OSError):
            os.chdir(os.path.expanduser("~"))
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_OF_THE_AGENT)}
    # As if the environment had been activated, for `!pip` and the like.
    path = os.pathsep.join([os.path.dirname(sys.executable), kept.get("PATH", os.defpath)])
    wanted = host_environment({**kept, "PATH": path, "PWD": os.getcwd(), **bootstrap.environment})
    os.environ.clear()
    os.environ.update(wanted)


def _find_front(bootstrap: hosts.Bootstrap, identity: bytes) -> str:
    """The first address at which the holder of the kernel's key answers."""
    caller = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    for address in sorted(bootstrap.addresses, key=lambda address: address != caller):
        options = {"reconnect_ivl": -1, **hosts.heartbeat_options(bootstrap.timeout)}
        pulse = agent.client(bootstrap.server_key, identity, **options)
        events = pulse.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        )
        pulse.connect(f"tcp://{address}:{bootstrap.pulse_port}")
        heard = events.poll(_CONNECT_MILLISECONDS) and recv_monitor_message(events)["event"]
        if heard == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            threading.Thread(target=_end_with, args=(pulse, events), daemon=True).start()
            return address
        pulse.disable_monitor()
        events.close()
        pulse.close()
    sys.exit(
        f"It can't connect to the kernel at {', '.join(bootstrap.addresses)} (port "
        f"{bootstrap.pulse_port}). Hosts must be able to open connections to the kernel's "
        "machine: check the firewall, or give --address."
    )


def _end_with(pulse: Any, events: Any) -> None:
    while events not in zmq.select([pulse, events], [], [])[0]:
        pulse.recv()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)


def _chosen_interfaces() -> dict[str, str]:
    # In variables, or in the files that NCCL reads for those that are unset.
    chosen: dict[str, str] = {}
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in ("/etc/nccl.conf", user_file):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            chosen.update(re.findall(r"(?m)^(NCCL_SOCKET_IFNAME)=(\S+)", file.read()))
    return chosen | {name: os.environ[name] for name in INTERFACE_VARIABLES if os.environ.get(name)}


def _hello(bootstrap: hosts.Bootstrap, front: str, closed_port: int) -> hosts.Hello:
    with socket.socket(type=socket.SOCK_DGRAM) as unused:
        unused.connect((front, bootstrap.pulse_port))  # only looks up the route
        address = unused.getsockname()[0]
    interfaces = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    return hosts.Hello(
        name=bootstrap.name or os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        front=front,
        address=address,
        interfaces=interfaces,
        preset=_chosen_interfaces(),
        versions=installed_versions(),
        elsewhere="" if _is_here(bootstrap.directory) else os.getcwd(),
        closed_port=closed_port,
    )


def _is_here(directory: str) -> bool:
    return os.path.realpath(directory) == os.getcwd()


def main() -> None:
    bootstrap = _read_bootstrap(sys.argv[1])
    _settle_in(bootstrap)

    def greet(identity: bytes) -> tuple[hosts.Bootstrap, hosts.Hello]:
        return bootstrap, _hello(
            bootstrap, _find_front(bootstrap, identity), closed_port.getsockname()[1]
        )

    with bind_closed_port() as closed_port:
        agent.serve(greet, lifeline=None)
