"""What ipywidgets needs on a rank: ids that match across ranks, and Output's capturing."""

import hashlib
import json
import sys
import threading
import time
from collections import Counter
from typing import Any

from ddpkernel.protocol.events import Clear, Display, Logged, RankEvent, Warned, Write
from ddpkernel.rank import patches
from ddpkernel.rank.frames import in_subshell, start_service_thread
from ddpkernel.rank.interrupts import Interrupts

_FLUSH_SECONDS = 0.05


class _Capture:
    """Fills an Output widget here. The front end's way would take in other ranks' output too."""

    def __init__(self, widget: Any) -> None:
        self.widget = widget
        self._outputs: list[dict[str, Any]] = list(widget.outputs)
        self._changed = self._flush_due = False
        self._lock = threading.RLock()

    def add(self, event: Write | Logged | Display | Clear | Warned) -> None:
        with self._lock:
            now = isinstance(event, Clear) and not event.wait
            if vars(self.widget).pop("_clear_next", False) or now:
                self._outputs = []
            if isinstance(event, Clear):
                self.widget._clear_next = event.wait
            elif isinstance(event, Display):
                content = {"data": event.data, "metadata": event.metadata}
                self._outputs.append({"output_type": "display_data", **content})
            elif isinstance(event, Warned):
                self._write("stderr", f"{event.category}: {event.message}\n")
            else:
                self._write(event.stream, event.text)
            self._changed = True
            if not self._flush_due:
                self._flush_due = True
                start_service_thread("widget", self._flush_soon)

    def _write(self, name: str, text: str) -> None:
        if self._outputs and self._outputs[-1].get("name") == name:
            text = self._outputs.pop()["text"] + text
        self._outputs.append({"output_type": "stream", "name": name, "text": text})

    def _flush_soon(self) -> None:
        time.sleep(_FLUSH_SECONDS)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            changed, self._changed, self._flush_due = self._changed, False, False
            if changed:
                self.widget.outputs = tuple(self._outputs)


_Naming = tuple[str, Counter[bytes]]  # a request's token, and the widgets that it has made


class _OnThisThread(threading.local):
    def __init__(self) -> None:
        self.captures: list[_Capture] = []
        self.naming: _Naming | None = None  # a subshell's


class Widgets:
    def __init__(self, interrupts: Interrupts, diverting: set[object]) -> None:
        self._interrupts, self._diverting = interrupts, diverting
        self._naming: _Naming = ("", Counter())
        self._thread = _OnThisThread()
        for target in ("comm:create_comm", "ipykernel.comm:Comm.__init__"):
            patches.wrap(target, self._sharing_ids)

        patches.wrap_on_import(
            "ipywidgets.widgets.widget_output:Output.__exit__", self._letting_a_halt_through
        )

    def _letting_a_halt_through(self, real: Any) -> Any:
        def __exit__(output: Any, kind: Any, error: Any, traceback: Any) -> Any:
            if not (isinstance(error, KeyboardInterrupt) and self._interrupts.halted):
                return real(output, kind, error, traceback)
            real(output, None, None, None)
            return False

        return __exit__

    def _sharing_ids(self, real: Any) -> Any:
        def create(*args: Any, **options: Any) -> Any:
            if options.get("target_name") == "jupyter.widget" and not options.get("comm_id"):
                options["comm_id"] = self._shared_id(options)
            return real(*args, **options)

        return create

    def begin(self, token: str) -> None:
        if in_subshell():
            self._thread.naming = token, Counter()
        else:
            self._naming = token, Counter()

    def _shared_id(self, options: dict[str, Any]) -> str:
        """Ranks that make the same widget in the same cell share it, and it shows once."""
        state = hashlib.blake2b(json.dumps(options.get("data"), default=str).encode())
        for buffer in options.get("buffers") or ():
            state.update(buffer)
        token, made = self._thread.naming or self._naming
        made[state.digest()] += 1
        state.update(f"{token} {made[state.digest()]}".encode())
        return state.hexdigest()[:32]

    @property
    def capturing(self) -> bool:
        return bool(self._thread.captures)

    def takes(self, kind: str, content: dict[str, Any]) -> bool:
        """Whether the message starts or ends `with output:`, which the front end needn't know."""
        data = content.get("data")
        state = data.get("state") if kind == "comm_msg" and isinstance(data, dict) else None
        if not (isinstance(state, dict) and state.keys() == {"msg_id"}):
            return False
        module: Any = sys.modules.get("ipywidgets.widgets.widget")
        if module is None:
            return False
        instances = module._instances if hasattr(module, "_instances") else module.Widget.widgets
        if (widget := instances.get(content["comm_id"])) is None:
            return False
        captures = self._thread.captures
        for capture in [capture for capture in captures if capture.widget is widget]:
            captures.remove(capture)
            self._diverting.remove(capture)
            capture.flush()
        if state["msg_id"]:
            captures.append(_Capture(widget))
            self._diverting.add(captures[-1])
        return True

    def capture(self, event: RankEvent) -> bool:
        """Whether an Output widget took the event."""
        captures = self._thread.captures
        if not captures or not isinstance(event, Write | Logged | Display | Clear | Warned):
            return False
        if isinstance(event, Display) and event.kind == "update_display_data":
            return False
        captures[-1].add(event)
        return True
