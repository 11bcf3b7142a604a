"""What a rank emits. Events reach the front in the order that they happened."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from ddpkernel.protocol.evidence import Observation
from ddpkernel.protocol.journal import Facts, Position, RandomStates, Role
from ddpkernel.protocol.progress import Sample
from ddpkernel.protocol.snapshots import Site

Bundle = dict[str, Any]
# For the line that says where the ranks run. Front ends show it as stdout. nbval compares no stream
# of this name, so a notebook passes whether it was saved with the line or without.
SUMMARY_STREAM = "metadata"
# In the metadata of a display that shows text, the name of that text's stream.
STANDS_FOR_STREAM = "ddpkernel_stream"
# In the metadata of the panel, which no baseline compares.
IS_THE_PANEL = "ddpkernel_panel"
# How a rank's nested progress bars go from row to row: up is A, and down is B.
CURSOR_MOVE = re.compile(r"\x1b\[(\d{1,3})([AB])")
# Refused, so that a reloaded page asks each widget for its state, and not one rank for all.
WIDGET_CONTROL = "jupyter.widget.control"


class _Event(Struct, array_like=True, frozen=True):
    pass


class Write(_Event, frozen=True, tag=0, gc=False):
    """One call of sys.stdout.write or sys.stderr.write."""

    stream: str
    text: str


class Logged(_Event, frozen=True, tag=9):
    """One record that a handler of `logging` wrote."""

    stream: str
    text: str


class Printed(_Event, frozen=True, tag=13):
    """Stands for a run of plain prints: for each line a Write of its text, and one of its end."""

    stream: str
    text: str


class RawWrite(_Event, frozen=True, tag=1):
    """Text from a file descriptor. Where it was cut depends on timing."""

    stream: str
    text: str


class Display(_Event, frozen=True, tag=2):
    kind: str  # display_data, update_display_data or execute_result
    data: Bundle
    metadata: Bundle = {}
    display_id: str | None = None


class Clear(_Event, frozen=True, tag=3):
    wait: bool


class Warned(_Event, frozen=True, tag=4):
    category: str
    message: str
    location: str = ""
    native: bool = False  # came by file descriptor, so its place among other such text is loose


class Mark(_Event, frozen=True, tag=5):
    """A point in the rank's output: ready, begin, end, mute, unmute, or staged for a save."""

    name: str
    token: str = ""


class Relay(_Event, frozen=True, tag=6):
    """A Jupyter message that passes between the front end and a rank, such as a widget's."""

    msg_type: str
    content: Bundle
    metadata: Bundle = {}
    buffers: tuple[bytes, ...] = ()
    parent: Bundle = {}  # the header of the front end's request


class Prompt(_Event, frozen=True, tag=7):
    """The rank waits for a line. Equal prompts from several ranks are one question."""

    number: int  # counts the rank's prompts in this cell
    text: str
    password: bool
    debugger: bool
    site: Site | None
    is_a_load: bool = False  # the text is that of a `%ddp load`, and the front finds its save


class Ran(_Event, frozen=True, tag=8):
    """A top-level statement has finished, or has come to its first optimizer step."""

    position: Position
    role: Role
    facts: Facts
    random: RandomStates = {}
    sample: str = ""  # of weights and gradients at that step, which is equal on replicas
    steps: int = 0  # that the optimizer had taken before
    issued: int = 0  # as in Snapshot
    queued: bool = False  # the GPU was not seen to get through it, so it may yet fail there


class Observed(_Event, frozen=True, tag=10):
    observation: Observation


class Sampled(_Event, frozen=True, tag=14):
    sample: Sample


Output = Write | Printed | Logged | RawWrite | Display | Clear | Warned


class SubshellOutput(_Event, frozen=True, tag=11):
    """Output of the subshell's request with this token, and not of the cell."""

    token: str
    output: Output


class SubshellEnded(_Event, frozen=True, tag=12):
    token: str
    outcome: Bundle


RankEvent = (
    Output | Mark | Relay | Prompt | Ran | Observed | Sampled | SubshellOutput | SubshellEnded
)

_encoder = msgspec.json.Encoder(enc_hook=repr)


def pack(value: Any) -> bytes:
    # As JSON. Also for Jupyter's messages, since it is several times as fast as its own packer.
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        return _encoder.encode(without_surrogates(msgspec.to_builtins(value, enc_hook=repr)))


def without_surrogates(value: Any) -> Any:
    """Python strings may hold lone surrogates, which UTF-8 can't."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {without_surrogates(k): without_surrogates(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [without_surrogates(item) for item in value]
    return value
