"""ipykernel's application, made to behave alike from ipykernel 6.17 on."""

import json
from pathlib import Path
from typing import Any

import zmq
from ipykernel import heartbeat, iostream, kernelapp

from ddpkernel.compat import control, curve
from ddpkernel.protocol.errors import UsageError


class _IOPubThread(iostream.IOPubThread):  # type: ignore[misc]
    def __init__(self, socket: Any, pipe: bool = False, **options: Any) -> None:
        # The pipe is an unencrypted port for forked children, which the front never has.
        super().__init__(socket, pipe=False, **options)


class _Heartbeat(heartbeat.Heartbeat):  # type: ignore[misc]
    secret_key = b""

    def _bind_socket(self) -> None:
        curve.serve(self.socket, self.secret_key)
        super()._bind_socket()


class KernelApp(kernelapp.IPKernelApp):  # type: ignore[misc]
    """The kernelspec offers encryption whatever is installed, so this supplies it where need be."""

    hb_port: int
    _secret_key = b""
    outstream_class = None  # the front runs no code whose output is wanted

    def init_connection_file(self) -> None:
        super().init_connection_file()
        file = Path(self.abs_connection_file)
        key = json.loads(file.read_bytes()).get("curve_secretkey") if file.exists() else None
        if key and not curve.AVAILABLE:
            raise UsageError("Jupyter asks for encryption, and this pyzmq has no CurveZMQ.")
        self._secret_key = key.encode() if key else b""

    def _bind_socket(self, socket: Any, port: int) -> Any:
        curve.serve(socket, self._secret_key)
        return super()._bind_socket(socket, port)

    def init_iopub(self, context: Any) -> None:
        kernelapp.IOPubThread = _IOPubThread  # there is no setting for its class
        super().init_iopub(context)

    def init_heartbeat(self) -> None:
        self.heartbeat = _Heartbeat(zmq.Context(), (self.transport, self.ip, self.hb_port))
        self.heartbeat.secret_key, self.hb_port = self._secret_key, self.heartbeat.port
        self.heartbeat.start()

    def write_connection_file(self, **options: Any) -> None:
        if not self._secret_key:  # an older jupyter_client would drop the keys from Jupyter's file
            super().write_connection_file(**options)

    def init_kernel(self) -> None:
        self.shell_channel_thread = None  # the front routes to its own subshells
        super().init_kernel()
        control.listen_on_its_own_thread(self.kernel.control_stream)

    def start(self) -> None:
        super().start()
        # It may still be publishing its last status, on a socket that the exit is about to close.
        # libzmq would then abort the process.
        if self.control_thread and self.control_thread.is_alive():
            self.control_thread.stop()
            self.control_thread.join()
