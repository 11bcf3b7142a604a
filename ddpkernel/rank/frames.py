"""Reads stacks: where the user's code is, and what the user's threads are doing."""

import ctypes
import functools
import itertools
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import distributions
from traceback import walk_tb
from types import FrameType, ModuleType, TracebackType
from typing import Any, ParamSpec, TypeVar

import torch

from ddpkernel.protocol.snapshots import Site, Threads
from ddpkernel.protocol.stacks import Frame, Thread

KERNEL_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OF_THE_LOOPS = tuple(KERNEL_DIRECTORY + part for part in ("rank/loops/", "rank/state/cursors"))
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_NOT_THE_USERS = (KERNEL_DIRECTORY, _TORCH, _STANDARD, "<")
_WRITTEN_BY_TORCH = ("torch.", "_remote_module_")  # modules, in temporary folders
_DISTRIBUTED = _TORCH + "distributed" + os.sep
_COMMUNICATION = frozenset({
    "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all",
    "all_to_all_single", "backward", "barrier", "batch_isend_irecv", "broadcast",
    "broadcast_object_list", "gather_object", "irecv", "isend", "new_group", "recv_object_list",
    "reduce_scatter", "reduce_scatter_tensor", "send_object_list",
})  # fmt: skip
_NEEDS_DIST = frozenset(["gather", "recv", "reduce", "scatter", "send"])
# Loops that never run the user's code, by the end of their file's name and their function.
_HOUSEKEEPING = (
    ("multiprocessing/queues.py", "_feed"),
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("_utils/pin_memory.py", "_pin_memory_loop"),
    ("tqdm/_monitor.py", "run"),
    ("rich/live.py", "run"),
    ("IPython/core/history.py", "run"),
    ("zmq/utils/garbage.py", "run"),  # starts with the first large message
)

_MAIN_THREAD = threading.main_thread().ident

SUBSHELL = "subshell"  # the name of its service threads

cell_files: dict[str, None] = {}  # in the order that they last ran
_service_threads: set[threading.Thread] = set()

P = ParamSpec("P")
R = TypeVar("R")


class _Look(threading.local):
    tops: list[FrameType] | None = None  # the main thread's, while this thread looks at it


_look = _Look()
_handed_back: set[FrameType | None] = set()  # None says that the main thread is due to empty it


def looks_at_main_thread(function: Callable[P, R]) -> Callable[P, R]:
    """Leaves it to the main thread to free those of its frames that the function has read.

    A frame that returns meanwhile takes its variables to whoever holds it last. Some may be
    freed only on their own thread: TorchScript's call stack crashes the process otherwise.
    """

    @functools.wraps(function)
    def look(*args: P.args, **kwargs: P.kwargs) -> R:
        if _look.tops is not None or threading.get_ident() == _MAIN_THREAD:
            return function(*args, **kwargs)
        tops = _look.tops = []
        try:
            return function(*args, **kwargs)
        finally:
            _look.tops = None
            _hand_back(tops)

    return look


def _hand_back(tops: list[FrameType]) -> None:
    while tops:
        _handed_back.add(tops.pop())
    if _handed_back and None not in _handed_back:
        _handed_back.add(None)
        # Between two of its instructions, and in C, so that no tracer or interrupt meets it.
        api = ctypes.pythonapi
        if api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(_handed_back)):
            _handed_back.discard(None)  # Python's queue is full, so the next look asks again


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def cell_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that runs code from a cell."""
    while frame is not None and frame.f_code.co_filename not in cell_files:
        frame = frame.f_back
    return frame


def users_stack(frame: FrameType | None) -> list[FrameType]:
    # From the frame out to the outermost one in a cell. Empty if it was not called from one.
    stack = list(walk(frame))
    while stack and stack[-1].f_code.co_filename not in cell_files:
        stack.pop()
    return stack


def callers() -> list[FrameType]:
    """Of the function that asks. Its own frame would make a cycle, which keeps all their locals."""
    return users_stack(sys._getframe(2))


def take_locals(frame: FrameType, without: Iterable[str]) -> dict[str, Any]:
    """Until Python 3.13 the frame keeps the dictionary that it gives, and so all the values."""
    shown = frame.f_locals
    if type(shown) is dict and frame.f_trace is None:
        values = shown.copy()
        for name in without:
            shown.pop(name, None)
    else:
        values = dict(shown)
    for name in without:
        values.pop(name, None)
    return values


def entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def passed_by(error: BaseException) -> list[FrameType]:
    """The frames of the error and then of its causes, one of which may be where it all began."""
    return [frame for link in chain_of(error) for frame, _ in walk_tb(link.__traceback__)]


def is_kernels(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(KERNEL_DIRECTORY)


def is_of_the_loops(frame: FrameType) -> bool:
    """Whether it is one of ours that draws an item for the user's code, or enters that code."""
    return frame.f_code.co_filename.startswith(_OF_THE_LOOPS)


def leaves_a_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__exit__" and is_of_the_loops(frame)


def is_users(frame: FrameType) -> bool:
    return frame.f_code.co_filename in cell_files or is_users_file(frame.f_code.co_filename)


@looks_at_main_thread
def is_importing_a_library() -> bool:
    inner = itertools.takewhile(lambda frame: not is_users(frame), users_stack(main_frame()))
    return any(frame.f_code.co_name == "_find_and_load" for frame in inner)


def is_users_module(module: ModuleType) -> bool:
    file, name = vars(module).get("__file__"), str(vars(module).get("__name__"))
    if name.startswith(_WRITTEN_BY_TORCH):
        return False
    return type(file) is str and file.endswith(".py") and is_users_file(file)


def is_users_file(file: str) -> bool:
    return not (file.startswith(_NOT_THE_USERS) or _is_installed(file))


def _is_installed(file: str) -> bool:
    in_a_site = "/site-packages/" in file or "/dist-packages/" in file
    return in_a_site or _is_in_an_installed_package(file)


@functools.cache
def _is_in_an_installed_package(path: str) -> bool:
    """As `pip install --target` leaves them. The user's own files may lie beside the packages."""
    parent, name = os.path.split(path)
    is_one = parent in sys.path and name in _installed_in(parent)
    return is_one or (bool(name) and _is_in_an_installed_package(parent))


@functools.cache
def _installed_in(directory: str) -> set[str]:
    records = (one.read_text("RECORD") or "" for one in distributions(path=[directory]))
    return {
        line.partition(",")[0].partition("/")[0]
        for record in records
        for line in record.splitlines()
    }


def is_plumbing(frame: FrameType) -> bool:
    """Whether it only passes a call on: as the standard library, IPython and the kernel do."""
    file = frame.f_code.co_filename
    if _is_installed(file) and not is_kernels(frame):
        return any(
            f"/{name}/" in file for name in ("IPython", "ipykernel", "pexpect", "ptyprocess")
        )
    return file.startswith((KERNEL_DIRECTORY, _STANDARD, "<"))


def is_debuggers(frame: FrameType) -> bool:
    return "pydevd" in frame.f_code.co_filename


def _other_threads_frames() -> dict[int, FrameType]:
    # With the caller's own they would be a cycle, which keeps the tensors of finished functions.
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    if _look.tops is not None and _MAIN_THREAD in tops:
        _look.tops.append(tops[_MAIN_THREAD])
    return tops


@looks_at_main_thread
def python_stacks() -> tuple[Thread, ...]:
    tops = _other_threads_frames()
    return tuple(
        Thread(
            thread.name, _frames_of(tops.get(thread.ident or 0)), thread is threading.main_thread()
        )
        for thread in threading.enumerate()
        if thread not in _service_threads or thread is threading.main_thread()
    )


def _frames_of(top: FrameType | None) -> tuple[Frame, ...]:
    codes = ((frame.f_code, frame.f_lineno or 0) for frame in walk(top))
    return tuple(Frame(code.co_name, code.co_filename, line) for code, line in codes)[::-1]


def site_of(frame: FrameType | None) -> Site | None:
    return None if frame is None else Site(frame.f_code.co_filename, frame.f_lineno or 0)


def main_frame() -> FrameType | None:
    if threading.current_thread() is threading.main_thread():
        return sys._getframe(1)
    return _other_threads_frames().get(threading.main_thread().ident or 0)


def in_user_thread() -> bool:
    """False also on C++ threads, such as autograd's, which work for the main one."""
    if threading.get_ident() == _MAIN_THREAD:  # asked at each step and each wait
        return False
    thread = threading.current_thread()
    return thread is not threading.main_thread() and type(thread).__name__ != "_DummyThread"


def in_subshell() -> bool:
    return threading.current_thread().name == f"ddpkernel-{SUBSHELL}"


def note_service_threads() -> None:
    """The threads that exist before any cell has run are the kernel's."""
    _service_threads.update(threading.enumerate())
    for thread in _service_threads - {threading.main_thread()}:
        _hide_from_debugger(thread)


def start_service_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"ddpkernel-{name}", daemon=True)
    _hide_from_debugger(thread)
    thread.start()
    return thread


def _hide_from_debugger(thread: threading.Thread) -> None:
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)


def user_threads(communicators: set[int]) -> Threads:
    threads = [
        thread
        for thread in threading.enumerate()
        if thread not in _service_threads
        and not thread.name.startswith(("ddpkernel-", "pydevd", "debugpy"))
        and type(thread).__name__ != "_DummyThread"
    ]
    tops = _other_threads_frames() if threads else {}
    communicators &= {thread.ident for thread in threads}
    states = (_state(t, tops.get(t.ident or 0), t.ident in communicators) for t in threads)
    return max(states, default=Threads.IDLE)


def _state(thread: threading.Thread, top: FrameType | None, has_communicated: bool) -> Threads:
    codes = [frame.f_code for frame in walk(top)]
    if any(c.co_filename.endswith(f) and c.co_name == n for c in codes for f, n in _HOUSEKEEPING):
        return Threads.IDLE
    if codes and codes[0].co_name == "_worker" and "concurrent" in codes[0].co_filename:
        return Threads.IDLE  # a pool's worker, between jobs
    if timed := getattr(getattr(thread, "function", None), "__code__", None):
        codes.append(timed)  # what a Timer is about to call
    names = {name for code in codes if code.co_filename in cell_files for name in code.co_names}
    if (
        has_communicated
        or any(code.co_filename.startswith(_DISTRIBUTED) for code in codes)
        or names & _COMMUNICATION
        or (names & _NEEDS_DIST and names & {"dist", "distributed"})
    ):
        return Threads.COMMUNICATING
    return Threads.BUSY


def main_asleep_in_torch() -> FrameType | None:
    """The main thread's top frame, if it sleeps inside torch's C++, as DDP's backward does."""
    before = main_frame()
    if before is None or not (before.f_code.co_filename.startswith(_TORCH) or _awaits(before)):
        return None
    main = threading.main_thread()
    clock = time.pthread_getcpuclockid(main.ident or 0)
    position, used = before.f_lasti, time.clock_gettime_ns(clock)
    time.sleep(0.005)  # frees the GIL, in case that is all it was waiting for
    with open(f"/proc/self/task/{os.getpid()}/stat") as stat:
        sleeping = stat.read().rpartition(")")[2].split()[0] == "S"
    unmoved = main_frame() is before and before.f_lasti == position
    return before if sleeping and unmoved and time.clock_gettime_ns(clock) == used else None


def native_thread_runs_python() -> bool:
    """Whether one of autograd's or gloo's threads is in a hook, for which the main one may wait."""
    pythons = {t.ident for t in threading.enumerate() if type(t).__name__ != "_DummyThread"}
    tops = _other_threads_frames().items()
    return any(ident not in pythons and not _awaits(top) for ident, top in tops)


def _awaits(frame: FrameType) -> bool:
    return frame.f_code.co_name == "wait_for_future" and is_kernels(frame)
