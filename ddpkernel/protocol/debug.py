"""Prompts, debugpy and stacks on a rank."""

from typing import Any

from msgspec import Struct


class Answer(Struct, frozen=True):
    """To the rank's prompt with this number."""

    number: int
    text: str


class Dap(Struct, frozen=True):
    """A request for the rank's debugpy. Its response and events are pushed to the front."""

    message: dict[str, Any]


class Explore(Struct, frozen=True):
    """A debugger's question about a rank that is not stopped."""

    command: str
    arguments: dict[str, Any]


class Stacks(Struct, frozen=True):
    """Ask for every thread's Python stack."""


class FindBlocker(Struct, frozen=True):
    """Answered with a Blocker, or None."""
