import socket

import nbformat
import pytest
from harness import Kernel
from notebook_runs import attempt, execute, write

IMPORT = "import os, time, torch, warnings, torch.distributed as dist"
STEADY = [
    IMPORT,
    "time.sleep(torch.rand(()).item() / 3)\nprint(rank % 2); warnings.warn('w'); display('<b>'); rank",
    ("1 / rank; dist.barrier()", "raises-exception"),
    "print(world_size)",
]


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        (
            ["jupyter", "nbconvert", "--execute", "--to", "notebook"],
            "1 / (rank - 3); dist.barrier()",
            "[rank 3] ZeroDivisionError",
        ),
        (
            ["jupyter", "execute"],
            "rank and dist.barrier()",
            "CollectiveDeadlock: ranks 1-3 wait in barrier for rank 0",
        ),
        (
            ["papermill", "--no-progress-bar"],
            "rank == 2 and os.abort(); dist.barrier()",
            "RankDied: rank 2 was killed by SIGABRT",
        ),
        (["pytest", "--nbmake"], "assert rank != 1, 'odd one'", "odd one"),
    ],
)
def test_a_failure_on_any_rank_fails_the_run(tmp_path, command, code, cause):
    write(tmp_path / "n.ipynb", IMPORT, code)
    output = ["out.ipynb"] * (command[0] == "papermill")
    status, said = attempt(*command, "n.ipynb", *output, cwd=tmp_path, DDPKERNEL_RANKS="4")
    assert status == 1 and cause in said


def test_papermills_parameters_reach_every_rank(tmp_path):
    write(tmp_path / "n.ipynb", ("rate = 0", "parameters"), "print(rate, world_size)")
    assert attempt("papermill", "n.ipynb", "out.ipynb", "-p", "rate", "0.5", cwd=tmp_path)[0] == 0
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[0].text == "0.5 2\n"


def test_two_runs_save_the_same_outputs_which_nbval_accepts_and_html_shows(tmp_path):
    notebook = write(tmp_path / "source" / "n.ipynb", *STEADY)
    first, second = (execute(notebook, tmp_path, DDPKERNEL_RANKS="4") for _ in range(2))
    assert first == second and first[-1].text == "4\n"
    status, said = attempt(
        "pytest", "--nbval", "n.ipynb", cwd=tmp_path, DDPKERNEL_RANKS="4", DDPKERNEL_LIVE="0"
    )
    assert status == 0 and "4 passed" in said
    html = attempt("jupyter", "nbconvert", "--to", "html", "--stdout", "n.ipynb", cwd=tmp_path)[1]
    assert (
        "[ranks 0,2] 0\n[ranks 1,3] 1" in html
        and "&lt;b&gt;" in html
        and "Variables are kept" in html
    )


def test_the_line_on_where_ranks_run_is_ignored_by_check(tmp_path):
    code = "%ddp start -n 3\nprint(world_size)"
    with Kernel() as kernel:
        cell = kernel.finish(
            kernel.send("execute_request", {"code": code}, metadata={"cellId": "a"})
        )
    assert cell.text == f"3 ranks on {socket.gethostname()}, using gloo and the CPU.\n3\n"
    notebook = nbformat.read(write(tmp_path / "n.ipynb", code), 4)
    saved = [{k: v for k, v in output.items() if k != "transient"} for output in cell.outputs]
    notebook.cells[0].update(outputs=nbformat.from_dict(saved), execution_count=1)
    nbformat.validate(notebook)
    nbformat.write(notebook, tmp_path / "n.ipynb")
    status, said = attempt("ddpkernel", "run", "--check", "n.ipynb", cwd=tmp_path)
    assert status == 0, said
