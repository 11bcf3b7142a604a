"""Keeps the output of a subshell, or of a front end's hidden request, out of the cell's."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from ddpkernel.protocol.events import Clear, Display, Output, RankEvent, Relay, Warned
from ddpkernel.protocol.execute import Execute
from ddpkernel.rank.output.event_writer import EventWriter

Sink = Callable[[Output | Relay], None]

_MOST_DISPLAYS = 100


class _OnThisThread(threading.local):
    sink: Sink | None = None


class Routes:
    def __init__(self, event_writer: EventWriter) -> None:
        self._send, self._diverting = event_writer.send, event_writer.diverting
        self._thread = _OnThisThread()
        # VS Code's requests show a placeholder, and leave a thread to put the answer there.
        self._by_display: OrderedDict[str | None, Sink] = OrderedDict()

    @contextlib.contextmanager
    def to(self, sink: Sink) -> Iterator[None]:
        """Sends this thread's output there."""
        self._thread.sink = sink
        self._diverting.add(sink)
        try:
            yield
        finally:
            self._thread.sink = None
            self._diverting.remove(sink)

    def past_the_cell(self, request: Execute) -> contextlib.AbstractContextManager[None]:
        """Sends this thread's output to the front end as it is, or nowhere."""

        def sink(event: Output | Relay) -> None:
            if isinstance(event, Display) and event.display_id:
                self._by_display[event.display_id] = sink
                if len(self._by_display) > _MOST_DISPLAYS:
                    self._by_display.popitem(last=False)
            if isinstance(event, Relay):
                self._send(event)
            elif request.answers:
                self._send(_as_published(event, request.parent, request.count - 1))

        return self.to(sink)

    def take(self, event: RankEvent) -> bool:
        """Whether the event has gone elsewhere than to the cell."""
        sink = self._thread.sink
        if sink is None and type(event) is Display:
            sink = self._by_display.get(event.display_id)
        if sink is None or not isinstance(event, Output | Relay):
            return False
        sink(event)
        return True


def _as_published(event: Output, parent: dict[str, Any], count: int) -> Relay:
    """The message that a plain kernel would send."""
    content: dict[str, Any]
    if isinstance(event, Display):
        kind, content = event.kind, {"data": event.data, "metadata": event.metadata}
        if kind == "execute_result":
            content["execution_count"] = count
        else:
            content["transient"] = {"display_id": event.display_id} if event.display_id else {}
    elif isinstance(event, Clear):
        kind, content = "clear_output", {"wait": event.wait}
    elif isinstance(event, Warned):
        kind, content = "stream", {"name": "stderr", "text": f"{event.category}: {event.message}\n"}
    else:
        kind, content = "stream", {"name": event.stream, "text": event.text}
    return Relay(kind, content, parent=parent)
