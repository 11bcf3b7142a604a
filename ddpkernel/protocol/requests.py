"""How a request reaches a rank. The requests are in the other files here, by feature."""

from msgspec import Struct

from ddpkernel.protocol import saves
from ddpkernel.protocol.debug import Answer, Dap, Explore, FindBlocker, Stacks
from ddpkernel.protocol.insights import AskTime, AskUsage
from ddpkernel.protocol.repair import DropChannels, GetSnapshot, Halt
from ddpkernel.protocol.subshells import RunInSubshell, StopSubshell
from ddpkernel.protocol.training import MeetAt, StepWithout

Request = Struct
# Served by a thread of its own, even while a cell is blocked.
ON_CONTROL = (
    GetSnapshot,
    DropChannels,
    Halt,
    MeetAt,
    StepWithout,
    RunInSubshell,
    StopSubshell,
    saves.TakeInventory,
    saves.WriteSave,
    saves.FinishSave,
    saves.PollSave,
    saves.DropSave,
    Answer,
    Dap,
    Explore,
    Stacks,
    FindBlocker,
    AskUsage,
    AskTime,
)
PUSH = "ddp_push"  # the type of a message that a rank sends unasked


def message_type(kind: type[Request]) -> str:
    return f"ddp_{kind.__name__.lower()}_request"
