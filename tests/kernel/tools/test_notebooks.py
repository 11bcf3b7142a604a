import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from harness import ANSI, NCCL
from notebook_runs import NOTEBOOKS, ROOT, errors, execute, run, torchrun


@pytest.mark.gloo_only  # the new environment has no simulator
def test_the_tour_runs_from_a_built_wheel(tmp_path):
    """The wheel goes in a new environment, which borrows only the dependencies from this one."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *tmp_path.glob("*.whl"),
    )
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(nbformat.__file__).parents[1]))
    assert str(packages) in run(
        python, "-c", "import ddpkernel; print(ddpkernel.__file__)", cwd=tmp_path
    )
    specs = json.loads(
        run(python, "-m", "jupyter_client.kernelspecapp", "list", "--json", cwd=tmp_path)
    )
    assert specs["kernelspecs"]["ddpkernel"]["resource_dir"].startswith(str(tmp_path / "env"))

    run(tmp_path / "env/bin/ddpkernel", "install", "--prefix", tmp_path / "jupyter", cwd=tmp_path)
    outputs = execute(
        NOTEBOOKS / "tour.ipynb", tmp_path, JUPYTER_PATH=str(tmp_path / "jupyter/share/jupyter")
    )
    check_the_tour(outputs)


@pytest.mark.skipif(not NCCL, reason="needs NCCL")
@pytest.mark.nccl_core
def test_the_tour_runs_on_nccl(tmp_path):
    check_the_tour(execute(NOTEBOOKS / "tour.ipynb", tmp_path))


def check_the_tour(outputs):
    text = "".join(output.get("text", "") for output in outputs)
    device = "cuda:0" if NCCL else "cpu"
    assert text.startswith(
        f"hello from every rank\n[rank 0] I am rank 0 of 2, on {device}\n[rank 1] I am"
    )
    assert text.count("[ranks 0-1] UserWarning: find_unused_parameters=True") == 1
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    assert errors(outputs) == ["ValueError"]
    assert float(text.split()[-1]) < 0.01


def test_the_tours_training_equals_torchruns(two, tmp_path):
    cells = [
        c.source for c in nbformat.read(NOTEBOOKS / "tour.ipynb", 4).cells if c.cell_type == "code"
    ][1:3]
    cells.append("if rank == 0: print(losses, [p.tolist() for p in model.parameters()])")
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist\ndist.init_process_group()\n"
        "rank, world_size = dist.get_rank(), dist.get_world_size()\n"
        + ("device = rank\n" if NCCL else "device = 'cpu'\n")
        + "\n".join(cells)
        # Gloo's thread may be freeing the last tensors as Python ends, which aborts the process.
        + "\nimport os, sys; dist.barrier(); sys.stdout.flush(); os._exit(0)"
    )
    expected = torchrun(2, tmp_path / "train.py")
    two.run("torch.set_default_device('cpu')")
    printed = [two.run(cell).stdout for cell in cells][-1]
    assert len(printed) > 4000 and printed.removeprefix("[rank 0] ") in expected


@pytest.mark.extended
@pytest.mark.nccl_core
def test_the_failures_notebook(tmp_path):
    outputs = execute(NOTEBOOKS / "failures.ipynb", tmp_path)
    deadlock = "CollectiveDeadlock"
    assert errors(outputs) == [
        "KeyError",
        deadlock,
        deadlock,
        deadlock,
        "CollectiveMismatch",
        deadlock,
        "RankDied",
    ]
    assert outputs[-1].text == "equal weights on every rank\n"
    assert "Using gloo" not in str(outputs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", "0"], "from 1 up"),
        (["--usr"], "Did you mean --user"),
        (["--name", "a b"], "only letters"),
    ],
)
def test_install_refuses_bad_input(tmp_path, arguments, cause):
    command = [sys.executable, "-m", "ddpkernel", "install", "--prefix", tmp_path, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in ANSI.sub("", done.stderr)


def test_the_mistakes_notebook_is_warned_in_its_tagged_cells_alone(tmp_path):
    outputs = execute(NOTEBOOKS / "mistakes.ipynb", tmp_path)
    assert sum(output.get("text", "").count("TrainingWarning") for output in outputs) == 8


@pytest.mark.extended
def test_the_inspecting_notebook_is_warned_of_its_drift_alone(tmp_path):
    outputs = str(execute(NOTEBOOKS / "inspecting.ipynb", tmp_path))
    assert outputs.count("TrainingWarning") == 1 and "(rank 0 / ranks 1-3)" in outputs


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    ["resuming", *(f"libraries/{p.stem}" for p in NOTEBOOKS.glob("lib*/*.ipynb"))],
)
def test_a_healthy_notebook_earns_no_training_warning(tmp_path, name):
    outputs = execute(NOTEBOOKS / f"{name}.ipynb", tmp_path)
    assert outputs and "TrainingWarning" not in str(outputs)
