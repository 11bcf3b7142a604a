"""Runs a rank as an ipyparallel engine. Everything private to ipyparallel's engine is here."""

import json
from datetime import datetime, timezone
from typing import Any

import zmq
from ipyparallel.engine import app as engine_app
from traitlets.config import Config

from ddpkernel.compat.engines import ensure_control_thread, ensure_notebook_defaults
from ddpkernel.protocol.hosts import KEEPALIVE, Descriptors, RankSpec
from ddpkernel.rank import patches
from ddpkernel.rank.kernel import RankKernel

for _name in ("init_signal", "start_heartbeat"):
    if not hasattr(engine_app.IPEngine, _name):
        raise ImportError(f"ipyparallel's IPEngine has no {_name}, so ranks can't be started.")

patches.replace("ipyparallel.engine.app:Kernel", RankKernel)
patches.replace("jupyter_client.session:utcnow", lambda: datetime.now(timezone.utc))


class RankEngine(engine_app.IPEngine):  # type: ignore[misc]
    spec: RankSpec
    descriptors: Descriptors
    # The kernel captures output itself.
    out_stream_factory = display_hook_factory = None

    def init_signal(self) -> None:
        """Called once the kernel exists, and before IPython runs the user's start-up files."""
        ensure_control_thread(self.kernel)
        self.kernel.become(self.spec, self.descriptors)
        ensure_notebook_defaults(self.kernel.shell)

    def start_heartbeat(self, *args: Any) -> None:
        super().start_heartbeat(*args)
        self.kernel.announce()


def run_engine(spec: RankSpec, descriptors: Descriptors) -> None:
    config = Config()
    config.Session.session = spec.uid
    config.Session.digest_history_size = 0  # nobody else can read a message, to replay it
    config.IPEngine.log_level = "ERROR"
    config.IPEngine.work_dir = spec.directory
    config.IPEngine.timeout = 120.0
    # The host agent watches the rank, and ends it when the kernel goes.
    config.IPEngine.enable_nanny = False
    config.IPEngine.max_heartbeat_misses = 0
    engine = RankEngine.instance(config=config, connection_info_env=json.dumps(spec.connection))
    engine.spec, engine.descriptors = spec, descriptors
    engine.context = zmq.Context()  # its options must not reach the user's sockets
    for name, value in KEEPALIVE.items():
        setattr(engine.context, name, value)
    engine.initialize([])
    engine.start()
