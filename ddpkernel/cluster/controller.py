"""The ipyparallel controller's process. Everything private to ipyparallel's controller is here.

It prints how to connect, then lives until its input closes.
"""

import json
import multiprocessing
import os
import secrets
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import zmq
from ipyparallel.controller.app import IPController
from traitlets.config import Config

from ddpkernel.compat import curve
from ddpkernel.ports import Reservations
from ddpkernel.protocol.network import EVERYWHERE, LOOPBACK


class Controller(IPController):  # type: ignore[misc]
    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self.connections: dict[str, Any] = {}
        self._reservations = Reservations()

    def next_port(self, pool_name: str = "common") -> int:
        """Holds on to the port. The stock method lets go, and another kernel can take it."""
        return self._reservations.hold(EVERYWHERE)  # the monitor has an address of its own

    def save_connection_dict(self, fname: str, cdict: dict[str, Any]) -> None:
        self.connections["engine" if fname == self.engine_json_file else "client"] = cdict

    def init_hub(self) -> None:
        super().init_hub()
        # The hub would otherwise decode a copy of every message, and keep its id for ever.
        self.hub.monitor.setsockopt(zmq.UNSUBSCRIBE, b"")
        self.hub.monitor.setsockopt(zmq.SUBSCRIBE, b"heartmonitor")

    def launch_broadcast_schedulers(self, *args: Any) -> None:
        """The front addresses each rank itself. Engines still connect, so something must listen."""
        self._unused = self.context.socket(zmq.ROUTER)
        self.bind(self._unused, self.engine_url("task"))
        for index in range(self.number_of_leaf_schedulers):
            self.bind(self._unused, self.engine_url("broadcast", index))


def _end_with_input() -> None:
    while os.read(0, 4096):
        pass
    os.killpg(0, signal.SIGKILL)  # the heart monitor too


def main() -> None:
    directory, ip = sys.argv[1:]
    threading.Thread(target=_end_with_input, daemon=True).start()
    profile = Path(directory, "controller")
    profile.mkdir()
    os.chdir(profile)  # ipyparallel would read config files from the notebook's directory
    config = Config()
    config.ProfileDir.location = str(profile)
    config.Session.key = secrets.token_hex(32).encode()
    config.TaskScheduler.scheme_name = "none"
    config.IPController.update(
        enable_curve=curve.AVAILABLE, use_threads=True, db_class="NoDB", log_level="ERROR"
    )
    config.IPController.update(engine_ip=ip, client_ip=ip, monitor_ip=LOOPBACK, location=LOOPBACK)
    config.IPController.broadcast_scheduler_depth = 0
    controller = Controller.instance(config=config)
    controller.initialize([])
    print(json.dumps(controller.connections), flush=True)
    # The front takes the end of our output for the end of us, so no child may keep it open.
    os.register_at_fork(after_in_child=lambda: os.dup2(2, 1))
    multiprocessing.set_start_method("fork")  # no longer the default, from Python 3.14
    controller.start()
