"""Diverts what a rank would publish on iopub to its events, so that all has one order."""

from typing import Any

from ddpkernel.protocol.events import Clear, Display, Relay
from ddpkernel.rank.output.event_writer import EventWriter
from ddpkernel.rank.output.widgets import Widgets

_DISPLAYS = ("display_data", "update_display_data", "execute_result")


def divert_iopub(kernel: Any, event_writer: EventWriter, widgets: Widgets) -> None:
    send = kernel.session.send

    def divert(stream: Any, message: Any, content: Any = None, *args: Any, **more: Any) -> Any:
        if stream is not kernel.iopub_socket:
            return send(stream, message, content, *args, **more)
        kind = message if isinstance(message, str) else message["header"]["msg_type"]
        content = content if isinstance(message, str) else message["content"]
        if kind in _DISPLAYS:
            display_id = (content.get("transient") or {}).get("display_id")
            name = None if display_id is None else str(display_id)
            event_writer.emit(Display(kind, content["data"], content.get("metadata") or {}, name))
        elif kind == "clear_output":
            event_writer.emit(Clear(bool(content["wait"])))
        elif kind.startswith("comm_") and not widgets.takes(kind, content):
            buffers = tuple(bytes(buffer) for buffer in more.get("buffers") or ())
            parent = (more.get("parent") or {}).get("header", {})
            event_writer.emit(Relay(kind, content, more.get("metadata") or {}, buffers, parent))
        return None

    kernel.session.send = divert
