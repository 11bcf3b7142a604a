"""How a rank asks the extension's host for one of Colab's secrets: as for a password."""

import re

IN_COLAB = "_DDPKERNEL_IN_COLAB"  # a variable that the host sets for its guest
_PROMPT = "Colab's secret "


def secret_prompt(name: str) -> str:
    return _PROMPT + name


def secret_named_by(prompt: str) -> str | None:
    found = re.fullmatch(rf"(?:\[ranks? \S+\] )?{_PROMPT}(\S+)", prompt)
    return found[1] if found else None
