"""Turns a process, forked or spawned, into a rank."""

import atexit
import contextlib
import ctypes
import faulthandler
import io
import os
import signal
import sys
import traceback
from types import FrameType
from typing import NoReturn

import msgspec
import numpy
import torch

from ddpkernel.boundary import contained
from ddpkernel.protocol.hosts import FAREWELL_SIGNAL, Descriptors, RankSpec
from ddpkernel.rank import patches
from ddpkernel.rank.engine import run_engine
from ddpkernel.rank.state.find import is_a

_PR_SET_PDEATHSIG = 1
_PR_SET_PTRACER = 0x59616D61
_exit = os._exit


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        _exit(1)


def become_rank(spec: RankSpec, descriptors: Descriptors, agent: int) -> NoReturn:
    try:
        # Its children can then be signalled with it. And Linux shares out the CPU by session, so
        # ranks in one session would take longer over a step than torchrun's.
        os.setsid()
        die_with(agent)
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(agent), 0, 0, 0)
        _take_descriptors(descriptors)
        os.environ.update(spec.environment)
        os.chdir(spec.directory)
        sys.argv = ["ddpkernel"]
        # Forks would otherwise all draw the same numbers. Python's own generator reseeds itself.
        torch.default_generator.seed()
        numpy.random.seed()
        _record_last_words(descriptors.crash)
        signal.signal(FAREWELL_SIGNAL, _leave)
        run_engine(spec, descriptors)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    _exit(1)


def _take_descriptors(descriptors: Descriptors) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(descriptors.stdout, 1)
    os.dup2(descriptors.stderr, 2)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)


def _record_last_words(crash: int) -> None:
    pid = os.getpid()
    faulthandler.enable(crash, all_threads=True)
    os.register_at_fork(after_in_child=faulthandler.disable)

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(crash, all_threads=False)
        _exit(status)

    patches.replace("os:_exit", exit_with_stack)


def _leave(number: int, frame: FrameType | None) -> None:
    """IPython's exit handler empties the namespace, which flushes the user's open files.

    There may not be time for that, so those in variables go first.
    """
    for value in list(vars(sys.modules["__main__"]).values()):
        with contained:
            if is_a(value, io.IOBase):
                value.flush()
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
    _exit(0)


def main() -> None:
    kind = tuple[RankSpec, Descriptors]
    become_rank(*msgspec.json.decode(sys.stdin.buffer.read(), type=kind), agent=os.getppid())
