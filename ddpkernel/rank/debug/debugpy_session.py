"""A rank's debugpy. Everything private to debugpy's pydevd is here.

It is connected at the first request, over a socket pair, and traces only the cells that ask.
"""

import contextlib
import json
import os
import re
import socket
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ddpkernel.rank import frames, patches
from ddpkernel.rank.interrupts import Interrupts

_KERNEL_PACKAGES = (
    "IPython",
    "ipykernel",
    "ipyparallel",
    "jupyter_client",
    "tornado",
    "traitlets",
    "zmq",
)
# What IPython and the kernel call between two statements, where a step must not land.
_KERNEL_MODULES = ("asyncio/**", "ast.py", "codeop.py", "contextlib.py", "enum.py", "signal.py")


def _is_cell(path: str) -> bool:
    return re.search(r"/ddpkernel-\w+/ipykernel_cells/[0-9]+\.py$", path) is not None


def _attach_arguments() -> dict[str, Any]:
    hidden = [
        f"{os.path.dirname(sys.modules[name].__file__ or '')}/**" for name in _KERNEL_PACKAGES
    ]
    hidden += [os.path.join(sysconfig.get_path("stdlib"), name) for name in _KERNEL_MODULES]
    hidden += [f"{frames.KERNEL_DIRECTORY}**"]
    rules = [{"path": path, "include": False} for path in hidden]
    return {"justMyCode": False, "subProcess": False, "redirectOutput": False, "rules": rules}


def _except_on_the_main_thread(real: Callable[..., None]) -> Callable[..., None]:
    # The kernel traces that one itself, in the cells that ask.
    return lambda *args, **kwargs: real(*args, **kwargs) if frames.in_user_thread() else None


class Debugger:
    def __init__(self, interrupts: Interrupts, push: Callable[[dict[str, Any]], None]) -> None:
        self._interrupts, self._push = interrupts, push
        self._pydb: Any = None
        self._monitoring: Any = None  # what pydevd uses in place of tracing, from Python 3.12
        self._socket: socket.socket | None = None
        self.tracing = False
        os.register_at_fork(after_in_child=self._leave_child_alone)
        for name in ("debug_this_thread", "trace_this_thread"):
            patches.wrap_on_import(f"debugpy:{name}", _except_on_the_main_thread)

    def send(self, message: dict[str, Any]) -> None:
        # From the control thread. The response is pushed later, so that it never waits.
        if self._socket is None:
            self._socket = self._connect()
        if message["command"] == "attach":
            message["arguments"] = _attach_arguments()
        elif message["command"] in ("pause", "setBreakpoints") and self._joins_running_cell(
            message
        ):
            self.tracing = True
            self._pydb.enable_tracing(self._pydb.trace_dispatch, apply_to_all_threads=True)
            self._pydb.disable_tracing()
            self._pydb.set_tracing_for_untraced_contexts()
        body = json.dumps(message).encode()
        self._socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def _joins_running_cell(self, message: dict[str, Any]) -> bool:
        wants_stop = message["arguments"].get("breakpoints", True)
        return bool(wants_stop) and self._interrupts.token is not None and not self.tracing

    def _connect(self) -> socket.socket:
        import debugpy.server.api  # noqa: F401  (it sets pydevd up to speak DAP)
        import pydevd
        import pydevd_tracing

        patches.wrap("pydevd_file_utils:exists", lambda real: lambda p: _is_cell(p) or real(p))
        ours, theirs = socket.socketpair()
        patches.replace("pydevd:start_client", lambda *_: theirs)
        pydevd.settrace(
            "localhost",
            suspend=False,
            trace_only_current_thread=True,
            patch_multiprocessing=False,
            wait_for_ready_to_run=False,
            notify_stdin=False,
        )
        self._pydb = pydevd.get_global_debugger()
        if getattr(pydevd, "PYDEVD_USE_SYS_MONITORING", False):
            self._monitoring = pydevd.pydevd_sys_monitoring
        self._pydb.disable_tracing()
        pydevd_tracing.restore_sys_set_trace_func()  # it would complain about pdb
        self._watch_stops()
        frames.start_service_thread("debugger", lambda: self._relay(ours))
        return ours

    def _relay(self, link: socket.socket) -> None:
        with link.makefile("rb") as reader:
            while header := reader.readline():
                reader.readline()
                message = json.loads(reader.read(int(header.partition(b":")[2])))
                if message["type"] == "response" or message.get("event") == "stopped":
                    self._push(message)

    def _watch_stops(self) -> None:
        wait = self._pydb.do_wait_suspend

        def wait_then_heed_interrupt(
            thread: threading.Thread, frame: Any, event: str, *args: Any, **kwargs: Any
        ) -> None:
            # IPython raises and catches plenty while it formats a traceback.
            ipythons = event == "exception" and not frames.callers()
            if self._interrupts.halted or (ipythons and thread is threading.main_thread()):
                self.resume()
            else:
                wait(thread, frame, event, *args, **kwargs)
            # Here pydevd is in order again, and the line that it stopped at has not yet run.
            if thread is threading.main_thread() and self._interrupts.halted:
                self._interrupts.raise_pending()

        self._pydb.do_wait_suspend = wait_then_heed_interrupt

    def resume(self) -> None:
        # Also ends a step, which would otherwise go on into the next cell.
        if self._pydb is not None:
            from _pydevd_bundle.pydevd_api import PyDevdAPI

            PyDevdAPI().request_resume_thread("*")

    @contextlib.contextmanager
    def cell(self, trace: bool) -> Iterator[None]:
        if trace and self._pydb is not None:
            self.tracing = True
            self._pydb.patch_threads()
            self._pydb.enable_tracing(apply_to_all_threads=self._monitoring is not None)
        try:
            yield
        finally:
            if self.tracing:
                self._untrace()
                self.resume()

    def _untrace(self) -> None:
        from _pydev_bundle.pydev_monkey import undo_patch_thread_modules

        self.tracing = False
        if self._monitoring:  # for one thread it would stay installed, and shut that one out
            self._monitoring.stop_monitoring(all_threads=True)
        else:
            self._pydb.disable_tracing()
        threading.settrace(None)
        undo_patch_thread_modules()

    def stop_here(self) -> None:
        # For breakpoint() under the visual debugger.
        import pydevd

        caller = next(f for f in frames.walk(sys._getframe()) if not frames.is_kernels(f))
        pydevd.settrace(suspend=True, trace_only_current_thread=True, stop_at_frame=caller)

    def _leave_child_alone(self) -> None:
        # A DataLoader worker that met a breakpoint would wait for threads that it lacks.
        if self.tracing:
            self._untrace()
        self._pydb = None
