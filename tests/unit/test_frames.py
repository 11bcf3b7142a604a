import gc
import threading
import types
import weakref

import pytest
from harness import wait_for

from ddpkernel.rank import frames


class Activations:
    pass


@pytest.mark.parametrize(
    "look",
    [
        frames.python_stacks,
        frames.main_frame,
        frames.native_thread_runs_python,
        lambda: frames.user_threads(set()),
    ],
)
def test_looking_at_a_function_does_not_keep_its_variables(look):
    def work():
        activations, looking = Activations(), threading.Thread(target=look)
        looking.start()
        looking.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert work()() is None
    finally:
        gc.enable()


def test_a_function_that_returns_during_a_look_has_its_variables_freed_on_its_own_thread():
    seen, returned, freed_on = threading.Event(), threading.Event(), []

    @frames.looks_at_main_thread
    def look():
        top = frames.main_frame()
        seen.set()
        return returned.wait(10) and top.f_lineno

    def work():
        activations = Activations()
        weakref.finalize(activations, lambda: freed_on.append(threading.current_thread()))
        looking.start()
        assert seen.wait(10)

    looking = threading.Thread(target=look)
    work()
    returned.set()
    looking.join()
    wait_for(lambda: freed_on)
    assert freed_on == [threading.main_thread()]


def test_a_module_that_torch_wrote_to_a_temporary_folder_is_not_the_users(tmp_path):
    def is_users(name):
        (module := types.ModuleType(name)).__file__ = str(tmp_path / f"{name}.py")
        return frames.is_users_module(module)

    assert is_users("torch_helpers") and not is_users("_remote_module_non_scriptable")
    assert not is_users("torch._inductor.runtime.compile_tasks.c4x")
