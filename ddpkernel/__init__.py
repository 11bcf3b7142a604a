"""A Jupyter kernel that runs a notebook on N PyTorch ranks."""

import importlib
import sys

__version__ = "0.3.0"
_EXTENSION = "ddpkernel.extension.host"  # every process imports this file, and few need that


class TrainingWarning(UserWarning):
    """Training runs without an error, and what the ranks did shows that its result is wrong."""


def load_ipython_extension(shell: object) -> None:
    """`%load_ext ddpkernel`. On a rank there is nothing to do."""
    if "ddpkernel.rank.kernel" not in sys.modules:
        importlib.import_module(_EXTENSION).load(shell)


def unload_ipython_extension(shell: object) -> None:
    if host := sys.modules.get(_EXTENSION):
        host.unload()
