import json
import re
from pathlib import Path

import psutil
import pytest
from harness import IMPORTS, NCCL, Kernel
from notebook_runs import attempt

MODEL = "torch.manual_seed(0); net = nn.Linear(3, 2); net(torch.ones(3)).sum().backward()\n"


def rows(cell):
    return [re.split(r"  +", line) for line in cell.text.splitlines()[2:]]


def test_equal_values_take_one_line_and_touch_nothing(four):
    four.run(
        MODEL
        + "import numpy\nbox = {'a': [1, 2.5, 'x', None, {3}], 'n': net, 'np': numpy.arange(4)[::-1], 'long': list(range(99))}; box['me'] = box"
    )
    four.run("state = torch.get_rng_state()")
    counts = four.run("%ddp status").text.partition("Process groups")[2]
    assert (
        four.run("%ddp compare box --grads --assert  # it's fine").text
        == "box is equal on ranks 0-3\n"
    )
    assert four.run("%ddp status").text.partition("Process groups")[2] == counts
    four.run("assert torch.equal(state, torch.get_rng_state())")


def test_other_objects_are_compared_by_what_they_hold(two):
    two.run(
        "import collections, functools\nword = 'a b'\n"
        "box = [torch.Generator().manual_seed(1), collections.deque([torch.ones(2)]),\n"
        "       functools.partial(print, torch.ones(2), {word, 1}, word, word if rank else ' '.join('ab'))]"
    )
    assert two.run("%ddp compare box").text == "box is equal on ranks 0-1\n"
    cell = two.run(
        "%rank 1 box[0].seed(); box[1][0][1] = 3; box[2].args[0][0] = 0\n%ddp compare box"
    )
    assert [row[0] for row in rows(cell)] == ["box[0]", "box[1][0]", "box[2]"]
    two.run("ring = functools.partial(print, torch.ones(2, device='meta')); ring.peers = {ring}")
    two.run("%ddp compare ring --assert")


@pytest.mark.parametrize(
    "made",
    [
        "ps = [nn.Parameter(torch.zeros(1)) for _ in 'ab']; value = {ps[0]: rank, ps[1]: 0}",
        "class M(nn.Linear):\n    def get_extra_state(self): return rank\ntorch.manual_seed(0); value = M(1, 1)",
        "p = nn.Parameter(torch.ones(1)); value = torch.optim.SGD([p]); (p * rank).backward()",
        "value = torch.ones(1, requires_grad=True) * 2; value.retain_grad(); (value * rank).backward()",
        "class T:\n    def state_dict(self): return {'step': 0}\nvalue = T(); value.f, value.w = lambda: 0, rank",
        "class S(set): pass\nvalue = S([rank]); value.name = 'a'",
        "class L(list): pass\nvalue = L([1]); value.best = rank",
        "import numpy; value = numpy.ma.array([0.0, 0.0], mask=[rank, not rank])",
    ],
)
def test_no_part_of_a_value_is_overlooked(two, made):
    assert "differs on rank 1" in two.run(made + "\n%ddp compare value --grads").text


def test_only_what_differs_is_listed(four):
    four.run(
        MODEL
        + "if rank == 2: net.bias.data[1] += 0.5\nif rank == 0: net.weight.grad[0, 0] = float('nan')\n"
        "box = {'net': net, 'shape': torch.ones(3 if rank == 1 else 2), 'dtype': torch.ones(2, dtype=torch.int64 if rank == 3 else None), '<b>': 'ab'[rank == 1]}\n"
        "if rank: box['extra'] = 1"
    )
    cell = four.run("%ddp compare --grads box")
    assert cell.text.startswith("box differs on ranks 0-3, in 6 of 8 values\n")
    assert rows(cell) == [
        ["box['net'].weight.grad", "0", "1-3", "NaN"],
        ["box['net'].bias", "2", "0-1,3", "up to 0.5"],
        ["box['shape']", "1", "0,2-3", "float32[3], not float32[2]"],
        ["box['dtype']", "3", "0-2", "int64[2], not float32[2]"],
        ["box['<b>']", "1", "0,2-3", "'b', not 'a'"],
        ["box['extra']", "0", "1-3", "missing"],
        ["[rank 0] box['net'].weight.grad holds NaN"],
    ]
    assert "<b>" not in cell.data[0]["text/html"]


def test_an_optimizer_and_a_missing_variable(two):
    two.run(
        MODEL
        + "net.bias.grad *= rank + 1; optimizer = torch.optim.Adam(net.parameters()); optimizer.step()\n%rank 0 lone = [1, 2]"
    )
    assert [row[0] for row in rows(two.run("%ddp compare optimizer"))] == [
        "optimizer['state'][1]['exp_avg']",
        "optimizer['state'][1]['exp_avg_sq']",
    ]
    assert two.run("%ddp compare lone").text.startswith(
        "lone is missing on rank 1, and equal on rank 0\n[rank 1] NameError"
    )


def test_a_scalar_gets_a_chart(four):
    assert rows(four.run("%ddp compare 2.0 ** min(rank, 2)")) == [
        ["0", "1.0", "\u2588" * 5],
        ["1", "2.0", "\u2588" * 10],
        ["2-3", "4.0", "\u2588" * 20],
    ]


def test_tolerances_and_assert(two):
    two.run(
        "x = torch.ones(1200, 1000).t(); x[-1, -1] += rank * 1e-3\nbig = torch.tensor([2**60 + rank, 0])"
    )
    assert (
        "within tolerance (largest difference 0.001)"
        in two.run("%ddp compare x --atol 2e-3 --assert").text
    )
    assert (
        "x differs on rank 1"
        in two.fail("%ddp compare x --rtol=1e-4 --assert\nran = 1", "RanksDiffer").traceback
    )
    two.fail("%ddp compare big --assert", "RanksDiffer")
    two.fail("%ddp compare float('nan') --assert", "RanksDiffer")


def test_only_a_dtensors_replicas_are_compared(four):
    four.run(
        "from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh\n"
        "mesh = init_device_mesh('cpu', (2, 2), mesh_dim_names=('dp', 'tp'))\n"
        "x = DTensor.from_local(torch.full((2, 3), rank % 2.0), mesh, [Replicate(), Shard(0)])\n"
        "y = DTensor.from_local(torch.full((2, 3), rank * 1.0), mesh, [Shard(0), Shard(1)])"
    )
    assert four.run("%ddp compare x").text == (
        "x is equal on ranks 0-3\nx: DTensor on mesh (dp=2, tp=2), Replicate(), Shard(dim=0); local float32[2, 3] on ranks 0-3\n"
    )
    assert "no replicas to compare" in four.run("%ddp compare y").text
    assert rows(four.run("%rank 3 x.to_local().add_(2);\n%ddp compare x"))[0] == [
        "x",
        "3",
        "1",
        "up to 2",
    ]
    assert "this communicates" in four.fail("%ddp compare x.full_tensor()", "UsageError").traceback
    four.check_group()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no variable holds"),
        ("x --grad", "Did you mean --grads"),
        ("x --rtol", "takes a number"),
        ("nothing", "NameError"),
        ("threading.Lock()", "can't be compared"),
    ],
)
def test_bad_comparisons(two, line, cause):
    assert cause in two.fail(f"%ddp compare {line}", "UsageError").reply["evalue"]


def test_a_comparison_can_be_interrupted(two):
    cell = two.submit("%ddp compare print('in') or time.sleep(600)")
    two.until(lambda: "in" in cell.text)
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")
    two.check_group()


def test_comparing_an_equal_gigabyte_takes_little_memory():
    def peaks():
        return {
            p.pid: int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{p.pid}/status").read_text())[1])
            * 1024
            for p in processes
        }

    with Kernel(2) as kernel:
        kernel.run(
            IMPORTS
            + "\nmodel = nn.ParameterList([torch.ones(16000, 8000), torch.ones(8000, 16000).t()])"
        )
        processes = [p for p in kernel.processes() if p.status() != psutil.STATUS_ZOMBIE]
        before = peaks()
        assert kernel.run("%ddp compare model").text == "model is equal on ranks 0-1\n"
        assert max(peak - before[pid] for pid, peak in peaks().items()) < 100e6


@pytest.mark.gloo_only  # the simulator has no profiler
def test_a_profile_finds_the_planted_straggler_and_writes_one_aligned_trace(four):
    cell = four.run(
        "%%ddp profile\nfor _ in range(4):\n    time.sleep(0.75 * (rank == 2)); dist.all_reduce(torch.ones(1000).double())"
    )
    assert cell.text.startswith("Rank 2 is the straggler: 3.")
    assert [output["output_type"] for output in cell.outputs] == ["display_data"]
    lanes = {line[0]: line for line in cell.text.splitlines()[2:6]}
    assert lanes["2"].count("\u2588") > 40 and lanes["0"].count("\u00b7") > 40
    assert re.search(r"all_reduce +4 +\S+ m?s +32 kB", cell.text)
    directory = Path(four.run("print(os.getcwd())").stdout.strip())
    events = json.loads((directory / re.search(r"Open (\S+)", cell.text)[1]).read_text())[
        "traceEvents"
    ]
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == [
        f"rank {r}" for r in range(4)
    ]
    spans = sorted(
        (e["pid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["name"] == "gloo:all_reduce"
    )
    for same in (spans[index::4] for index in range(4)):  # none can end before all have begun
        assert max(start for _, start, _ in same) < min(end for *_, end in same) + 1000


@pytest.mark.gloo_only
def test_a_profile_of_even_ranks_names_nobody_and_survives_a_failure(two):
    assert two.run("%%ddp profile\ntime.sleep(4); dist.barrier()").text.startswith(
        "No rank holds the others up."
    )
    assert (
        "compute"
        in two.fail("%%rank 0,1\n%%ddp profile\n1 / rank; dist.barrier()", "ZeroDivisionError").text
    )
    two.check_group()


def test_status_has_memory_groups_and_recent_collectives(two):
    two.run(
        "%ddp restart\n"
        + IMPORTS
        + "\ntorch.ones(50_000_000).sum(); kept = torch.ones(500_000); pair = dist.new_group()"
    )
    two.run(
        "dist.all_reduce(torch.ones(2), group=pair)\ndist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)"
    )
    text = two.run("%ddp status --collectives").text
    row = r"\n1 +\S+ +\d+ +(?:cpu|cuda:1) +idle +(\d+) MB \((\d+) MB\) +[\d.]+ m?s"
    on_its_gpu = r" +(\d+) MB \((\d+) MB\)" if NCCL else ""
    *_, current, peak = map(int, re.search(rf"{row}{on_its_gpu}\n", text).groups())
    assert peak - current > 150
    assert re.search(r"\n0 +0-1 +(gloo|nccl) +0 +1\n1 +0-1 +\1 +2 +0\n", text)
    assert re.search(
        r" 1 +0-1 +all_reduce\(float32\[2\], SUM\) +cell \d+, line 1: dist.all_reduce", text
    )


def test_the_doctor(tmp_path):
    status, said = attempt("ddpkernel", "doctor", cwd=tmp_path, TORCH_NCCL_ASYNC_ERROR_HANDLING="1")
    assert status == 0 and "a planted deadlock was diagnosed and repaired" in said
    assert re.search(
        r"warning variables +TORCH_NCCL_ASYNC_ERROR_HANDLING=1.*\n +The kernel overrides", said
    )
    spec = tmp_path / "kernels" / "ddpkernel"
    spec.mkdir(parents=True)
    (spec / "kernel.json").write_text(
        json.dumps({"argv": ["/gone/python"], "display_name": "x", "language": "python"})
    )
    status, said = attempt(
        "ddpkernel",
        "doctor",
        cwd=tmp_path,
        JUPYTER_PATH=str(tmp_path),
        DDPKERNEL_BACKEND="nccl",
        CUDA_VISIBLE_DEVICES="",
    )
    assert status == 1
    assert re.search(r"failed  interpreter +/gone/python.*\n +Run .* install", said)
    assert re.search(r"failed  two ranks +UsageError: The nccl backend", said)


def test_the_doctor_names_a_patch_that_cannot_be_made(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'zygote' in ' '.join(sys.orig_argv):\n    import torch; del torch._C._collect_all"
    )
    status, said = attempt("ddpkernel", "doctor", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert status == 0
    assert "warning patches        There is no torch._C._collect_all, so a deadlock in" in said
