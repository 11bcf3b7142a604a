"""jupyter_kernel_test's own checks."""

import inspect
import os
from unittest import mock

import jupyter_kernel_test
import pytest
from harness import clean_environment


class TestProtocol(jupyter_kernel_test.KernelTests):
    kernel_name = "ddpkernel"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('a')", "%ddp status")
    incomplete_code_samples = ("def f():", "print('''a", "%%rank 0\nx = 1")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1 + 2 + 3", "result": "6"},)
    code_display_data = (
        {
            "code": "from IPython.display import HTML; display(HTML('<b>a</b>'))",
            "mime": "text/html",
        },
    )
    code_history_pattern = "1 + 2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; print(1); clear_output()"

    def execute_helper(self, *args, **kwargs):
        """Its own gives each message 0.1 s."""
        channel = type(self.kc.iopub_channel)
        get = channel.get_msg

        async def awaited(self, timeout):  # jupyter_client 7's is a coroutine
            return await get(self, 60)

        patient = (
            awaited if inspect.iscoroutinefunction(get) else lambda self, timeout: get(self, 60)
        )
        with mock.patch.object(channel, "get_msg", patient):
            return super().execute_helper(*args, **kwargs)

    def test_error(self):
        """It counts messages, and live output would show the first rank's error ahead of the rest."""
        self.flush_channels()
        self.execute_helper("%ddp start --no-live")
        self.addCleanup(self.execute_helper, "%ddp start --live")
        super().test_error()

    @classmethod
    def setUpClass(cls):
        with mock.patch.dict(os.environ, clean_environment(), clear=True):
            super().setUpClass()
        cls.kc.execute_interactive("0", timeout=60)  # its own limit leaves no time to start


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("%%rank| 0\nx = 1", "Run a cell, or one statement"),
        ("%ra|nk 0 len(x)", "Run a cell, or one statement"),
        ("%rank 0 len|(x)", "number of items"),
        ("x = 1\n%ddp save|", "Save the variables"),
    ],
)
def test_shift_tab_on_a_magic_shows_its_help(two, typed, says):
    asked = two.client.inspect(typed.replace("|", ""), typed.index("|"))
    assert says in two.finish(two.follow(asked)).reply["data"]["text/plain"]
