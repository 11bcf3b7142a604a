"""Variables that torch reads only once."""

import re

import pytest
from harness import Kernel

THREADS = "import torch\nprint(torch.get_num_threads())"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Kernel(2, cwd=tmp_path_factory.mktemp("nb")) as running:
        yield running


@pytest.fixture
def kernel(shared):
    shared.run("%ddp restart")
    return shared


def test_set_before_torch_is_imported_they_take_effect(kernel):
    kernel.run("import os\nkept = [rank]\n!echo once >> ran")
    cell = kernel.run(
        "print('setting')\nos.environ['OMP_NUM_THREADS'] = '2'\n%env TORCH_DISTRIBUTED_DEBUG=INFO\n"
        f"{THREADS}\nprint(torch.distributed.get_debug_level().name, kept == [rank], open('ran').read())"
    )
    assert cell.stdout == "setting\nenv: TORCH_DISTRIBUTED_DEBUG=INFO\n2\nINFO True once\n\n"
    assert "\nThe ranks were started again, for OMP_NUM_THREADS, TORCH_DIST" in cell.text
    kernel.fail("if rank: os._exit(1)", "RankDied")
    assert kernel.run(THREADS).text == "2\n"
    assert kernel.run(f"%ddp resume\n{THREADS}").text.endswith("\n2\n")
    assert kernel.run(f"%ddp restart\n{THREADS}").text == "1\n"


def test_the_restart_runs_no_cell_again(kernel, tmp_path):
    (data := tmp_path / "data").write_text("255")
    kernel.run(
        f"%%rank 0\nx = float(open({str(data)!r}).read()) / 255; print(x, file=open({str(data)!r}, 'w'))"
    )
    cell = kernel.run("%env OMP_NUM_THREADS=2\n%rank 0 print(x)")
    assert cell.stdout.endswith("[rank 0] 1.0\n") and data.read_text() == "1.0\n"


def test_one_that_comes_too_late_gets_a_command_that_works(tmp_path):
    with Kernel(2, cwd=tmp_path) as kernel:
        kernel.run("import os, torch; kept = 1")
        cell = kernel.run(
            "os.environ.update(OMP_NUM_THREADS='2', LD_LIBRARY_PATH='/no where', TORCH_HOME='x')"
        )
        assert (
            "EnvironmentWarning: LD_LIBRARY_PATH, OMP_NUM_THREADS changed too late" in cell.stderr
        )
        assert not kernel.run("os.environ['OMP_NUM_THREADS'] = '2'").stderr
        kernel.run(re.search("%ddp resume.*", cell.stderr)[0])
        assert kernel.run(f"kept\n{THREADS}").text == "2\n"
        kernel.run("assert b'LD_LIBRARY_PATH=/no where' in open('/proc/self/environ', 'rb').read()")


def test_a_library_that_imports_torch_counts_and_ranks_must_agree(kernel):
    cell = kernel.run("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = str(rank)")
    assert "only if all ranks set it alike" in cell.stderr
    kernel.run("%%writefile library.py\nimport torch.nn as nn")
    assert "too late" in kernel.run("import library\nos.environ['OMP_NUM_THREADS'] = '2'").stderr


def test_the_visible_gpus_choose_the_default_count_of_ranks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import os, sys
if 'ddpkernel.rank.zygote' in ' '.join(sys.orig_argv):  # four GPUs, on which ranks use the CPU
    from ddpkernel.protocol.placement import Gpu, Inventory
    from ddpkernel.rank import gpus
    four = tuple(Gpu(f'GPU-{name}') for name in 'abcd')
    gpus.take_inventory = lambda: Inventory(four, os.environ.get('CUDA_VISIBLE_DEVICES'), 'cpu')
elif sys.orig_argv[1:4] == ['-m', 'ddpkernel', 'kernel']:
    from ddpkernel.protocol import placement
    placement._rank_slot = lambda *_: placement.RankSlot('cpu')
""")
    with Kernel(PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES=None) as kernel:
        assert kernel.run("print(world_size)").stdout == "4\n"
        assert kernel.run("%env CUDA_VISIBLE_DEVICES=0,2,3\nprint(world_size)").stdout.endswith(
            "\n3\n"
        )
