"""Lets inspect.getsource find a class that a cell defines, as TorchScript and others need."""

import inspect
import linecache
import re
from typing import Any

from ddpkernel.rank import frames, patches


def find_classes_in_cells() -> None:
    real = inspect.getfile

    def getfile(object: Any) -> str:
        if issubclass(type(object), type) and object.__module__ == "__main__":
            methods = (inspect.unwrap(v) for v in vars(object).values() if inspect.isfunction(v))
            own = [m.__code__.co_filename for m in methods if hasattr(m, "__code__")]
            statement = re.compile(rf"\s*class\s+{re.escape(object.__name__)}\b")
            # A class with no methods is taken from the last cell that defines one of its name.
            for file in (*own, *reversed(frames.cell_files)):
                if file in frames.cell_files and any(
                    map(statement.match, linecache.getlines(file))
                ):
                    return file
        return real(object)

    patches.replace("inspect:getfile", getfile)
