import gc
import threading
import weakref

import pytest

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
