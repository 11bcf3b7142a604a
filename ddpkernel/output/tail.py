"""The end of a cell's output, which may still change. It is a few displays, updated in place.

It never gets shorter by itself, since everything below it would jump.
"""

import re
from dataclasses import dataclass

from ddpkernel.output.displays import Displays
from ddpkernel.output.page import ANY_STREAM, joined
from ddpkernel.output.units import Message, text_message
from ddpkernel.protocol.events import STANDS_FOR_STREAM, Bundle

_STDERR = "application/vnd.jupyter.stderr"  # JupyterLab shows it as it does that stream
_BLANK = Message("display_data", {"data": {}, "metadata": {}})
# In a display, since each change sends all of it. JupyterLab hides a cell's outputs past the 50th.
_PIECE = re.compile(r"(?:[^\n]*\n){1,500}|[^\n]+")
_MOST_TEXT = 200_000


@dataclass
class _Slot:
    display_id: str
    shows: Message


class Tail:
    def __init__(self, name: str, displays: Displays, keeps_its_height: bool) -> None:
        self._name, self._displays, self._keeps_its_height = name, displays, keeps_its_height
        self._slots: list[_Slot] = []
        self._final: list[Message] = []  # the text at its top that will not change
        self._made = 0
        self._height = self._height_with_notes = 0  # the most lines that it has had

    @property
    def is_open(self) -> bool:
        return bool(self._slots)

    def holds(self, update: Message) -> bool:
        """Whether that update is for a display that is shown here, under another id."""
        return any(
            s.shows.content.get("transient") == update.content["transient"] for s in self._slots
        )

    def show(self, wanted: list[Message], note: str = "") -> list[Message]:
        """Replaces all that it shows."""
        wanted, note = self._padded(joined(self._final + wanted)), note and note + "\n"
        lines = _lines_in(wanted) + note.count("\n")
        if self._keeps_its_height:
            self._height = _lines_in(wanted)
            self._height_with_notes = max(self._height_with_notes, lines)
        wanted = _in_pieces(wanted)
        if below := note + " \n" * (self._height_with_notes - lines):
            wanted.append(text_message(ANY_STREAM, below))
        messages, used = self._lay(wanted)
        messages += self._blank(self._slots[used:])
        if not wanted:
            self._slots = []
        return messages

    def _padded(self, messages: list[Message]) -> list[Message]:
        if (missing := self._height - _lines_in(messages)) <= 0:
            return messages
        blank = text_message(ANY_STREAM, " \n" * missing)
        return [*messages[:-1], *joined([*messages[-1:], blank])]

    def commit(self, final: list[Message]) -> list[Message]:
        """Takes what will not change. Any display that this fills is no longer part of the tail."""
        if not (final and self._slots):
            self._shorten(final)
            return final
        pieces, self._final = _in_pieces(joined(self._final + final)), []
        fitting = next((at for at, one in enumerate(pieces) if not _fits(one)), len(pieces))
        if min(fitting, len(self._slots)) == len(pieces) and pieces[-1].type == "stream":
            self._final = [pieces.pop()]  # so what follows it stays in the display that it is in
        messages, used = self._lay(pieces[:fitting], makes_slots=False)
        for slot in self._slots[:used]:
            if transient := slot.shows.content.get("transient"):
                self._displays.move(transient["display_id"], slot.display_id)
        rest = pieces[sum(slot.shows is not _BLANK for slot in self._slots[:used]) :]
        del self._slots[:used]
        self._shorten(pieces)
        if rest:
            messages += self._close() + joined(rest + self._final)
            self._shorten(self._final)
            self._final = []
        return messages

    def _shorten(self, gone: list[Message]) -> None:
        lines = _lines_in(gone)
        self._height = max(self._height - lines, 0)
        self._height_with_notes = max(self._height_with_notes - lines, 0)

    def cut(self) -> list[Message]:
        """Ends it with what is final, so that what follows goes below the page's last output."""
        self._height = self._height_with_notes = 0
        messages = self.show([])
        self.forget()
        return messages

    def give_up_the_notes_room(self) -> None:
        self._height_with_notes = self._height

    def forget(self) -> None:
        self._slots, self._final, self._height, self._height_with_notes = [], [], 0, 0

    def _close(self) -> list[Message]:
        messages, self._slots = self._blank(self._slots), []
        return messages

    def _lay(self, wanted: list[Message], makes_slots: bool = True) -> tuple[list[Message], int]:
        """Also returns how many slots that took."""
        messages, at = [], 0
        for message in wanted:
            if message.type != "stream":  # a picture that moved would be drawn anew
                later = enumerate(self._slots[at:], at)
                found = next((index for index, slot in later if slot.shows == message), at)
                messages += self._blank(self._slots[at:found])
                at = found
            if at < len(self._slots):
                messages += self._put(self._slots[at], message)
            elif makes_slots:
                self._made += 1
                self._slots.append(_Slot(f"{self._name}-{self._made}", message))
                messages.append(_as_display("display_data", self._slots[-1]))
            else:
                break
            at += 1
        return messages, at

    def _blank(self, slots: list[_Slot]) -> list[Message]:
        return [message for slot in slots for message in self._put(slot, _BLANK)]

    def _put(self, slot: _Slot, message: Message) -> list[Message]:
        is_same, slot.shows = slot.shows == message, message
        return [] if is_same else [_as_display("update_display_data", slot)]


def _in_pieces(messages: list[Message]) -> list[Message]:
    pieces = []
    for message in messages:
        if message.type == "stream":
            name, text = message.content["name"], message.content["text"]
            pieces += [text_message(name, piece) for piece in _PIECE.findall(text)]
        else:
            pieces.append(message)
    return pieces


def _fits(message: Message) -> bool:
    return message.type != "execute_result" and len(message.content.get("text", "")) <= _MOST_TEXT


def _lines_in(messages: list[Message]) -> int:
    return sum(_text_of(message).count("\n") for message in messages)


def _text_of(message: Message) -> str:
    data = message.content.get("data", {})
    if data.keys() == {"text/plain"}:
        return f"{data['text/plain']}\n"
    return "" if data else str(message.content.get("text", "")).removesuffix("\n") + "\n"


def _as_display(kind: str, slot: _Slot) -> Message:
    content = slot.shows.content
    if slot.shows.type == "stream":
        data: Bundle = {"text/plain": content["text"]}
        if content["name"] == "stderr":
            data[_STDERR] = content["text"]
        content = {"data": data, "metadata": {STANDS_FOR_STREAM: content["name"]}}
    transient = {"display_id": slot.display_id}
    return Message(
        kind, {"data": content["data"], "metadata": content["metadata"], "transient": transient}
    )
