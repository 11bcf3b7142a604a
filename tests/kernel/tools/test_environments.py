"""What an older, newer or thinner environment lacks is switched off, and said."""

import re
from importlib import metadata

import pytest
from harness import IMPORTS, Kernel
from notebook_runs import attempt
from packaging.requirements import Requirement

REQUIREMENTS = {r.name: r for r in map(Requirement, metadata.requires("ddpkernel"))}
NO_CURVE = "import zmq; has = zmq.has; zmq.has = lambda name: name != 'curve' and has(name)"


def customised(directory, code):
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(directory)}


@pytest.mark.parametrize(
    "version", ["2.7.0", "2.8.0a0+5228986c39.nv25.6", "2.11.0+cu128", "3.1.0.dev20280101"]
)
def test_any_torch_from_2_7_on_is_left_in_place(version):
    assert REQUIREMENTS["torch"].specifier.contains(version)


@pytest.mark.parametrize(
    ("platform", "machine"), [("darwin", "arm64"), ("win32", "AMD64"), ("linux", "ppc64le")]
)
def test_pystack_is_not_asked_for_where_it_has_no_wheel(platform, machine):
    assert not REQUIREMENTS["pystack"].marker.evaluate(
        {"sys_platform": platform, "platform_machine": machine}
    )


def test_another_system_is_refused_at_once(tmp_path):
    code = "import sys, ddpkernel.cli; sys.platform = 'darwin'"
    status, said = attempt(
        "ddpkernel", "kernel", "-f", "none.json", cwd=tmp_path, **customised(tmp_path, code)
    )
    assert (status, said) == (2, "ddpkernel: ddpkernel needs Linux. On Windows, run it in WSL.\n")


def test_without_curve_one_machine_works_and_several_are_refused(tmp_path):
    environment = customised(tmp_path, NO_CURVE)
    with Kernel(2, encryption="disabled", **environment) as kernel:
        kernel.run(IMPORTS)
        kernel.fail("1 / rank; dist.barrier()", "ZeroDivisionError")
        assert (
            "no CurveZMQ" in kernel.fail("%ddp restart --hosts localhost:2", "UsageError").traceback
        )
        kernel.check_group()
    status, said = attempt("ddpkernel", "doctor", cwd=tmp_path, **environment)
    assert status == 0 and re.search("warning encryption +This pyzmq has no CurveZMQ", said)


def test_without_pystack_and_pygdbmi_only_their_features_are_lost(tmp_path):
    code = "import sys; sys.modules.update(pystack=None, pygdbmi=None)"
    with Kernel(2, **customised(tmp_path, code)) as kernel:
        kernel.run(IMPORTS)
        assert "pystack is not installed" in kernel.run("%ddp stacks --native").text
        assert "is not installed" in kernel.run("%%rank 0 --gdb malloc\n1").stderr
        kernel.check_group()


def test_what_an_unknown_torch_lacks_is_said_once(tmp_path):
    code = "import sys\nif 'zygote' in ' '.join(sys.orig_argv):\n    import torch; del torch._C._collect_all"
    with Kernel(2, **customised(tmp_path, code)) as kernel:
        assert kernel.run(IMPORTS).stderr.count("There is no torch._C._collect_all") == 1
        assert not kernel.fail("1 / rank; dist.barrier()", "ZeroDivisionError").stderr
