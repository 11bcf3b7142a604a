"""The one place where an error may end without reaching the user.

The kernel reads the user's objects, and so runs their code: a property, a `__repr__`, a broken
model. An error there must not fail their cell. Whoever uses the boundary must claim nothing of what
it could not read. CONTRIBUTING.md says how to see what ends here.
"""

import logging
from types import TracebackType

_log = logging.getLogger("ddpkernel")
_log.setLevel(logging.WARNING)  # whatever level a cell gives the root logger


class _Boundary:
    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        report(error)
        return True


def report(error: Exception) -> None:
    _log.debug("The kernel went on after an error.", exc_info=error)


contained = _Boundary()
