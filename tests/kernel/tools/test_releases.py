"""What users stored with each release still works. Never edit the files in tests/releases."""

import json
import shutil
import sys

import pytest
import torch
from harness import Kernel
from notebook_runs import ROOT, attempt, torchrun

from ddpkernel import config

SETTINGS = "print(world_size, __import__('torch').distributed.get_backend())"
RELEASES = ROOT / "tests/releases"
READS_THE_SAVES = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote them")


def releases_with(name):
    return sorted({path.parent.name for path in RELEASES.glob(f"*/{name}")})


@pytest.fixture(params=releases_with("kernel.json"))
def release(request, tmp_path):
    return shutil.copytree(RELEASES / request.param, tmp_path / "release")


@pytest.mark.parametrize("release", releases_with("*.ipynb"), indirect=True)
def test_notebooks_match_their_baselines(release):
    options = "--check --rtol 1e-5 --atol 1e-8 --timeout 120 --warnings default --allow-no-baseline"
    more = "--junit report.xml --output executed"
    status, said = attempt("ddpkernel", "run", ".", *options.split(), *more.split(), cwd=release)
    assert status == 0 and said.endswith("\n2 passed\n") and "not compared" not in said, said


def test_sizes_and_parameters(release):
    options = "--ranks 2 --backend gloo -p scale 1 --update"
    status, said = attempt("ddpkernel", "run", "errors.ipynb", *options.split(), cwd=release)
    assert status == 0 and "baseline saved" in said, said


def test_the_config_file_is_read_whole(release, monkeypatch):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(release / "config"))
    flags = (
        "--ranks 3 --backend gloo --start-method fork --check --keep-going --no-live --output-limit 2MB "
        "--launcher local --hosts a:4,user@b --nodes 2 --gpus-per-node 4 --partition gpu --time 2:00:00 "
        "--account lab --python ~/env/bin/python --env HF_TOKEN,WANDB_*,SEED=1 --address localhost "
        "--host-timeout 10"
    )
    from_file = config.resolve(*config.ambient_layers(()))
    assert from_file == config.resolve(config.flag_layer(flags.split(), "test"))
    assert (from_file.output_limit, from_file.env[-1], from_file.hosts[0]) == (
        2e6,
        "SEED=1",
        ("a", 4),
    )
    assert config.resolve(config.flag_layer(["--hostfile", "hosts"], "test")).hostfile == "hosts"


def test_the_kernelspec_starts_its_ranks(release, tmp_path, monkeypatch):
    spec = json.loads((release / "kernel.json").read_text())
    spec["argv"][0] = sys.executable  # as installed, it names the Python that wrote it
    (tmp_path / "kernels/three").mkdir(parents=True)
    (tmp_path / "kernels/three/kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    with Kernel(name="three") as kernel:
        assert kernel.run(SETTINGS).stdout == "3 gloo\n"


def test_the_exported_script_runs(release):
    assert torchrun(2, release / "exported.py", cwd=release) == "3 2\n"


@READS_THE_SAVES
@pytest.mark.parametrize("release", releases_with("save"), indirect=True)
def test_a_save_resumes_as_an_undisturbed_run_goes_on(release):
    def all_losses(kernel):
        code = "train(8); losses_by_rank = [None] * 2\n"
        code += "torch.distributed.all_gather_object(losses_by_rank, losses); print(sum(losses_by_rank, []))"
        return json.loads(kernel.run(code).stdout)

    with Kernel(cwd=release) as kernel:
        assert "on 2 ranks" in kernel.run("%ddp resume ./save").text
        assert kernel.run("len(losses), scheduler.last_epoch").text == "(3, 3)\n"
        resumed = all_losses(kernel)
        kernel.run("%ddp restart\n" + (release / "saved_cell.py").read_text())
        # Not bit for bit, since the save's three steps may be from another kind of processor.
        assert resumed == pytest.approx(all_losses(kernel), rel=1e-4)


@READS_THE_SAVES
@pytest.mark.parametrize("release", releases_with("unfinished"), indirect=True)
def test_a_run_that_was_saved_in_its_loop_goes_on(release):
    with Kernel(cwd=release) as kernel:
        said = kernel.run("%ddp continue ./unfinished").stdout
        assert "Going on from epoch 1, batch 2 (step 6).\n" in said, said
        whole = kernel.run("%ddp restart\n" + (release / "unfinished_cell.py").read_text()).stdout
    continued, undisturbed = (json.loads(text.rpartition("] ")[2]) for text in (said, whole))
    assert len(continued) == 12 and continued == pytest.approx(undisturbed, rel=1e-4)
