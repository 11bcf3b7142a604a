import json
import re
from xml.etree import ElementTree

import nbformat
import pytest
from harness import Kernel
from notebook_runs import attempt, torchrun, write

IMPORT = "import time, torch, warnings, torch.distributed as dist"


def ddpkernel(directory, *arguments):
    return attempt("ddpkernel", *arguments, cwd=directory)


def test_sizes_parameters_and_outputs(tmp_path):
    notebook = write(
        tmp_path / "n.ipynb", "%ddp start -n 5", "print(world_size, repr(rate), repr(name))"
    )
    before = notebook.read_bytes()
    name = "it's\nimport x"
    status, said = ddpkernel(
        tmp_path,
        "run",
        "n.ipynb",
        "--ranks",
        "2,3",
        "-p",
        "rate",
        "1e-3",
        "-p",
        "name",
        name,
        "--output",
        "out",
    )
    assert status == 0 and "cell 3 of 3" in said and said.endswith("\n2 passed\n")
    for size in (2, 3):
        [output] = nbformat.read(tmp_path / "out" / f"n.{size}-ranks.ipynb", 4).cells[-1].outputs
        assert output.text == f"{size} 0.001 {name!r}\n"
    assert notebook.read_bytes() == before


def test_a_baseline(tmp_path):
    cells = [
        ("shift, warn = 0, False", "parameters"),
        IMPORT,
        "print(1 + shift * rank, object())\nif warn: warnings.warn('new')",
        ("time.time()", "ddp-no-check"),
    ]
    write(tmp_path / "n.ipynb", *cells)
    status, said = ddpkernel(tmp_path, "run", "n.ipynb", "--check")
    assert status == 1 and "no saved outputs" in said
    assert ddpkernel(tmp_path, "run", "n.ipynb", "--update", "-p", "shift", "0.0")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["n.ipynb"]
    assert len(nbformat.read(tmp_path / "n.ipynb", 4).cells) == len(cells)
    assert ddpkernel(tmp_path, "run", "n.ipynb", "--check", "-p", "shift", "1e-7")[0] == 0
    status, said = ddpkernel(
        tmp_path, "run", "n.ipynb", "--check", "-p", "shift", "0.5", "-p", "warn", "True"
    )
    assert status == 1
    assert re.search(
        r"cell 3 \(print.*on rank 1:\n\+ new warning: UserWarning: new\n- 1.0 .*\n\+ 1.5 ", said
    )
    status, said = ddpkernel(tmp_path, "run", "n.ipynb", "--check", "-n", "3")
    assert status == 1 and "baseline is from 2 rank(s)" in said
    saved = (tmp_path / "n.ipynb").read_bytes()
    status, said = ddpkernel(
        tmp_path, "run", "n.ipynb", "--update", "--warnings", "error", "-p", "warn", "1"
    )
    assert status == 1 and "UserWarning: new" in said
    assert (tmp_path / "n.ipynb").read_bytes() == saved


def test_a_timeout_shows_every_ranks_stack(tmp_path):
    write(tmp_path / "n.ipynb", "%ddp start", IMPORT, "if rank: time.sleep(600)\ndist.barrier()")
    status, said = ddpkernel(tmp_path, "run", "n.ipynb", "--timeout", "20")  # covers start-up
    assert status == 1 and "took over 20 s" in said
    assert re.search(
        r"\[rank 0\]\n  cell 3, line 2: dist.barrier.*\[rank 1\]\n  cell 3, line 1", said, re.DOTALL
    )


def test_a_directory_of_notebooks_as_people_save_them(tmp_path):
    code = {
        "cell_type": "code",
        "source": "%%rank 1\r\nassert rank == 1",
        "metadata": {},
        "outputs": [],
        "execution_count": None,
    }
    other = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    modern = json.dumps(
        {"nbformat": 4, "nbformat_minor": 2, "metadata": other, "cells": [code]}, indent=1
    )
    (tmp_path / "a-broken.ipynb").write_text(modern[:40])
    (tmp_path / "b-windows.ipynb").write_bytes(modern.replace("\n", "\r\n").encode("utf-8-sig"))
    old = {
        "cell_type": "code",
        "input": ["assert world_size == 2"],
        "language": "python",
        "outputs": [],
        "metadata": {},
    }
    (tmp_path / "c-old.ipynb").write_text(
        json.dumps(
            {"nbformat": 3, "nbformat_minor": 0, "metadata": {}, "worksheets": [{"cells": [old]}]}
        )
    )
    write(tmp_path / "d" / "gpus.ipynb", "%ddp start --backend nccl\n%ddp require --gpus 2")
    write(tmp_path / "e <&>.ipynb", "raise ValueError('<\\x00\\x1b>')")
    write(tmp_path / ".ipynb_checkpoints" / "x.ipynb", "1 / 0")
    status, said = ddpkernel(tmp_path, "run", ".", "--junit", "report.xml")
    assert status == 2 and said.endswith("1 broken, 2 passed, 1 skipped, 1 failed\n")
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    results = [[(child.tag, child.get("message")[:25]) for child in case] for case in cases]
    assert results == [
        [("error", "it is not valid JSON: Exp")],
        [],
        [],
        [("skipped", "this notebook needs 2 GPU")],
        [("failure", "cell 1 (raise ValueError(")],
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.ipynb"], "can't be read"),
        (["n.ipynb", "--ranks", "2,x"], "--ranks is 'x'"),
        (["n.ipynb", "--chek"], "Did you mean --check"),
        (["n.ipynb", "--output", "."], "is an input"),
        (["n.ipynb", "--same", "-n", "2"], "--same compares"),
        (["n.ipynb", "-p", "a b", "1"], "no name"),
        (["n.ipynb", "--rtol", "nan"], "--rtol must be"),
    ],
)
def test_bad_usage(tmp_path, arguments, cause):
    write(tmp_path / "n.ipynb", "1")
    status, said = ddpkernel(tmp_path, "run", *arguments)
    assert status == 2 and cause in said


def test_an_unmet_requirement_starts_no_rank():
    with Kernel() as kernel:
        kernel.fail("%ddp require --gpus 1\nx = 1", "RequirementNotMet")
        kernel.fail("%ddp require --ranks 3\n%%rank 2\nx = 1", "RequirementNotMet")
        assert kernel.run("%ddp stacks").stdout == "No ranks are running yet.\n"
        assert (
            kernel.run("%ddp require --ranks 3 --gpus 0\n%ddp start -n 3\nworld_size").text == "3\n"
        )


def test_the_pytest_plugin(tmp_path):
    write(tmp_path / "n.ipynb", "%ddp require --ranks 2", "assert rank < 2")
    assert attempt("pytest", cwd=tmp_path)[0] == pytest.ExitCode.NO_TESTS_COLLECTED
    status, said = attempt("pytest", "--ddp-notebooks", ".", "--ddp-ranks", "1,2,3", cwd=tmp_path)
    assert (
        status == 1
        and "1 failed, 1 passed, 1 skipped" in said
        and "[rank 2] AssertionError" in said
    )


def test_an_exported_script_computes_what_the_notebook_does(tmp_path):
    write(
        tmp_path / "n.ipynb",
        "%ddp start -n 3\n" + IMPORT + "\ndist.init_process_group('gloo')",
        "!echo 5 >> scale.txt\nscale = float(open('scale.txt').read())",
        "torch.manual_seed(rank); weights = torch.rand(4) * scale\nkept, rank = rank, 8\n%rank -1 weights *= 2\nrank = kept; dist.destroy_process_group(dist.group.WORLD)",
        "%%rank ::2\n%%time\nweights += len('''a\nb''')",
        ("1 / 0", "raises-exception"),
        "if rank == 1: time.sleep(0.5); torch.save(weights, 'late.pt')",
        "weights += torch.load('late.pt'); dist.all_reduce(weights)\n%ddp status",
        "%%rank 0\nopen('result.txt', 'w').write(str(weights.tolist()))",
    )
    assert ddpkernel(tmp_path, "run", "n.ipynb")[0] == 0
    (tmp_path / "away").mkdir()
    status, said = ddpkernel(tmp_path, "export", "n.ipynb", "-o", "away/n.py")
    assert status == 0 and "cell 5 (1 / 0)" in said
    script = (tmp_path / "away/n.py").read_text()
    assert "ddp" not in script and "--nproc-per-node 3" in script
    torchrun(3, "n.py", cwd=tmp_path / "away")
    assert (tmp_path / "away/result.txt").read_text() == (tmp_path / "result.txt").read_text()
    assert attempt("jupyter", "nbconvert", "--to", "torchrun", "n.ipynb", cwd=tmp_path)[0] == 0
    assert (tmp_path / "n.py").read_text() == script


def test_export_names_all_that_it_cannot_translate(tmp_path):
    write(tmp_path / "n.ipynb", "%timeit f()", "1", "x = !ls")
    status, said = ddpkernel(tmp_path, "export", "n.ipynb", "-o", "n.py")
    assert (
        status == 2 and "cell 1" in said and "cell 3" in said and not (tmp_path / "n.py").exists()
    )


@pytest.mark.parametrize("ours", ["two", {"world_size": "2"}])
def test_a_baselines_broken_size_is_named(tmp_path, ours):
    notebook = nbformat.read(write(tmp_path / "n.ipynb", "1"), 4)
    notebook.metadata["ddpkernel"] = ours
    nbformat.write(notebook, tmp_path / "n.ipynb")
    status, said = attempt("ddpkernel", "run", "--check", "n.ipynb", cwd=tmp_path)
    assert status == 2 and "its metadata.ddpkernel is" in said and "Traceback" not in said


def test_an_unknown_option_lists_each_choice_once(tmp_path):
    status, said = attempt("ddpkernel", "stacks", "--x", cwd=tmp_path)
    assert status == 2 and said.count("--native") == 1
