"""`%load_ext ddpkernel` in a plain kernel. `make test-core` runs it with Colab's versions."""

import psutil
import pytest
from harness import IMPORTS, Kernel, alive, wait_for

pytestmark = pytest.mark.core

# Colab and Kaggle configure every kernel on the machine to be their own.
SITE_CONFIG = "c.IPKernelApp.kernel_class = 'ipykernel.ipkernel.IPythonKernel'"


def plain_kernel(directory, first=""):
    (directory / "profile_default").mkdir()
    (directory / "profile_default/ipython_config.py").write_text(SITE_CONFIG)
    kernel = Kernel(name="python3", encryption="disabled", cwd=directory, IPYTHONDIR=str(directory))
    kernel.run(f"here = 'host'\n{first}")
    assert "run on ranks" in kernel.run("%load_ext ddpkernel").text
    return kernel


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with plain_kernel(tmp_path_factory.mktemp("host")) as kernel:
        assert kernel.run(f"%ddp start -n 3\n{IMPORTS}").text.startswith("3 ranks on ")
        yield kernel


def test_cells_run_on_ranks_under_the_hosts_numbers(host):
    local = host.run("#@title Mount\n%%local\nhere")
    cell = host.run("print(rank % 2)\n%rank 1 print('one')\nworld_size")
    assert (local.text, cell.text) == ("'host'\n", "[ranks 0,2] 0\n[rank 1] 1\n[rank 1] one\n3\n")
    count = local.reply["execution_count"] + 1
    assert cell.reply["execution_count"] == cell.outputs[-1]["execution_count"] == count
    failed = host.fail("1 / rank; dist.barrier()", "ZeroDivisionError")
    assert f"(cell {count + 1}, line 1" in failed.traceback
    host.check_group()


def test_loading_it_again_leaves_the_cell_on_the_ranks(host):
    assert host.run("%load_ext ddpkernel\nworld_size").text == "3\n"


def test_the_hosts_own_requests_stay_with_it(host):
    assert host.run("print(here)", store_history=False).text == "host\n"
    asked = host.run("", silent=True, user_expressions={"x": "here"})
    assert asked.reply["user_expressions"]["x"]["data"] == {"text/plain": "'host'"}


def test_an_error_drops_the_queued_cells(host):
    cells = [
        host.submit(code, stop_on_error=True) for code in ("time.sleep(0.3); 1 / rank", "1", "2")
    ]
    assert [host.finish(cell).reply["status"] for cell in cells] == ["error", "aborted", "aborted"]
    host.until(lambda: host.attempt("1").reply["status"] == "ok")  # ipykernel 6 goes on for a while


def test_stop_ends_training_at_a_whole_step(host):
    cell = host.submit(
        "model = DDP(nn.Linear(2, 2)); opt = torch.optim.Adam(model.parameters())\n"
        "for i in range(10**9):\n    model(torch.ones(2)).sum().backward(); opt.step()\n"
        "    if i == 5: print('training')"
    )
    host.until(lambda: "training" in cell.text)
    host.manager.interrupt_kernel()
    assert "All ranks stopped after step" in host.failed(cell, "KeyboardInterrupt").traceback
    host.run("%ddp compare model --assert")


def test_input_is_asked_once_and_given_up_when_the_cell_fails(host):
    cell = host.submit("print(input('name? '))")
    assert host.answer("Ada") == "name? "
    assert host.finish(cell).text == "Ada\n"
    host.fail("input() if rank else 1 / 0", "ZeroDivisionError")


def test_completion_asks_the_kernel_that_would_run_the_cell(host):
    for code, name in (("world_s", "world_size"), ("%%local\nher", "here")):
        assert name in host.finish(host.follow(host.client.complete(code))).reply["matches"]


def test_a_widget_reaches_every_rank(host):
    model = host.run(
        "import ipywidgets; s = ipywidgets.IntSlider(); print(s.model_id)"
    ).text.strip()
    moved = host.send(
        "comm_msg", {"comm_id": model, "data": {"method": "update", "state": {"value": 7}}}
    )
    host.until(lambda: moved.idle)
    assert host.run("s.value").text == "7\n"
    assert model in host.finish(host.follow(host.client.comm_info("jupyter.widget"))).reply["comms"]


def test_the_ranks_end_with_their_kernel_the_extension_or_the_host(tmp_path):
    with plain_kernel(tmp_path) as kernel:

        def start():
            kernel.run("x = rank")
            return kernel.processes()[1:]

        below = start()
        psutil.Process(kernel.manager.provisioner.pid).children()[0].kill()
        assert "all variables are lost" in kernel.fail("x", "RankDied").traceback
        wait_for(lambda: not alive(below))

        below = start()
        kernel.run("%unload_ext ddpkernel")
        assert not alive(below)
        assert kernel.run("here").text == "'host'\n"

        kernel.run("%load_ext ddpkernel")
        below = start()
        kernel.processes()[0].kill()
        wait_for(lambda: not alive(below))


def test_on_ranks_the_extension_does_nothing(two):
    assert two.run("%load_ext ddpkernel\nworld_size").text == "2\n"
    assert two.run("%%local\nprint(rank)").text == "0\n"


# As much of Colab's package as reaches its page, which here has one secret.
COLAB = {
    "__init__": "from google.colab import _message, userdata",
    "_message": """
import IPython
class MessageError(Exception): pass
def blocking_request(request_type, request='', timeout_sec=5):
    assert 'rank' not in IPython.get_ipython().user_ns, 'a rank has no way to the page'
    return {'exists': request['key'] == 'HF_TOKEN', 'payload': 'hf_open_sesame'}
""",
    "userdata": """
from google.colab import _message
def get(key):
    reply = _message.blocking_request('GetSecret', request={'key': key}, timeout_sec=10)
    return reply['payload'] if reply['exists'] else None
""",
    "errors": "class Error(Exception): pass",
}


def test_on_colab_ranks_have_its_secrets_and_its_magic(tmp_path):
    (package := tmp_path / "google/colab").mkdir(parents=True)
    for name, text in COLAB.items():
        (package / f"{name}.py").write_text(text)
    with plain_kernel(tmp_path, "import google.colab") as kernel:
        kernel.run("from google.colab import userdata; key = userdata.get('HF_TOKEN')")
        cell = kernel.run("import huggingface_hub; print(huggingface_hub.get_token() == key, key)")
        assert cell.stdout == "True hf_open_sesame\n"
        assert kernel.run("%rank 1 print(userdata.get('other'))").text == "[rank 1] None\n"
        assert "key: it holds a password" in kernel.run("%ddp save").text
        assert kernel.run("%%shell\necho once").text == "once\n"
        kernel.fail("%shell exit 3", "CalledProcessError")
        found = kernel.finish(kernel.follow(kernel.client.inspect("len"))).reply["data"]
        assert found["application/json"]["docstring"].startswith("Return the number")
