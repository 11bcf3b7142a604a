import pytest
from nbformat import v4

from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.ranksets import condition_for, parse_ranks
from ddpkernel.runner.export import to_script
from ddpkernel.runner.translate import translate


@pytest.mark.parametrize(
    "spec", ["0", "0,2", "1-3", "-1", "::2", "[0, 1]", "1:", ":-1", "1--2", "01"]
)
@pytest.mark.parametrize("size", [4, 7])
def test_a_condition_selects_what_its_spec_does(spec, size):
    chosen = [
        r for r in range(size) if eval(condition_for(spec), {"_rank": r, "_world_size": size})
    ]
    assert tuple(chosen) == parse_ranks(spec, size)


@pytest.mark.parametrize(
    ("cell", "code"),
    [
        (
            "%%rank 0\ns = '''a\nb'''\nt = f'''{s}\nc'''",
            "if _rank == 0:\n    s = '''a\nb'''\n    t = f'''{s}\nc'''",
        ),
        (
            "for i in x:\n    %rank -1 f(i)",
            "for i in x:\n    if _rank == _world_size - 1:\n        f(i)",
        ),
        ("%ddp start -n 2\n%matplotlib inline\nzip?\n%time x = {1}\n%ddp status", "x = {1}"),
        ("%%rank 1\n%%time\n!ls", "if _rank == 1:\n    run_in_shell('ls')"),
        ("save()\n%ddp status\n%ddp\nload()", "save()\nwait_for_all_ranks()\nload()"),
        ("%%rank 1\n%debug", ""),
        ("%env A=it's", "os.environ['A'] = \"it's\""),
        ("x = 5 % 2", "x = 5 % 2"),
    ],
)
def test_translations(cell, code):
    assert translate(cell, is_first=False) == code


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%timeit f()", "needs IPython"),
        ("%%bash\nls", "`%%bash` needs IPython"),
        ("!echo {x}", "Python variables"),
        ("x = !ls", "not plain Python"),
        ("await f()", "not plain Python"),
        ("get_ipython().run_cell('')", "needs IPython"),
        ("%ddp copy x --from 0 --to 1", "no counterpart"),
        ("%ddp restart", "no counterpart"),
        ("%ddp load best", "no counterpart"),
        ("%ddp resume", "no counterpart"),
        ("%run other.ipynb", "needs IPython"),
    ],
)
def test_refusals(cell, cause):
    with pytest.raises(UsageError, match=cause):
        translate(cell, is_first=False)


def test_a_start_that_is_only_mentioned_chooses_nothing():
    mention = "%ddp start -n 4 --backend nccl"
    cells = [v4.new_markdown_cell(mention), v4.new_code_cell(f"x = 1  # or {mention}")]
    script, _ = to_script(v4.new_notebook(cells=cells), "n.py")
    assert "--nproc-per-node N" in script and 'init_process_group("nccl")' not in script


def test_future_imports_move_to_the_top_unless_they_are_text():
    text = "s = '''\nfrom __future__ import braces\n'''"
    cells = [
        v4.new_code_cell(text),
        v4.new_code_cell("from __future__ import (\n annotations); x = 1"),
    ]
    script, _ = to_script(v4.new_notebook(cells=cells), "n.py")
    compile(script, "n.py", "exec")
    assert text in script and "\nx = 1\n" in script
    assert script.index("from __future__ import annotations") < script.index("import os")


def test_what_is_left_out_and_matters_is_remarked_on():
    cells = [v4.new_code_cell("%ddp save --every 5\n%ddp compare model --assert\n%ddp load --list")]
    _, remarks = to_script(v4.new_notebook(cells=cells), "n.py")
    assert (
        len(remarks) == 2
        and "no saves" in remarks[0]
        and "model --assert` is left out" in remarks[1]
    )
