"""A rank raises, waits in vain or disagrees. Each test ends by using the group again."""

import re
from importlib import metadata

import pytest
from harness import NCCL, NEEDS_HSDP, until_exists

pytestmark = [pytest.mark.core, pytest.mark.nccl_core]

DDP_MODEL = """
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), {})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
def step(fault=lambda: None):
    optimizer.zero_grad()
    loss = model(torch.randn(3, 4) + rank).square().mean()
    fault()
    loss.backward()
    optimizer.step()
def weights():
    return torch.cat([p.detach().flatten() for p in model.parameters()])
"""
TRAINS = """
before = weights()
for _ in range(3): step()
copies = [torch.empty_like(before) for _ in range(world_size)]
dist.all_gather(copies, weights())
assert not torch.equal(before, copies[0]) and all(torch.equal(c, copies[0]) for c in copies)
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    for part in (net[0], net[2], net): fully_shard(part, mesh=mesh)
    return net, torch.optim.SGD(net.parameters(), lr=0.1)
def step(net, optimizer, fault=lambda: None):
    optimizer.zero_grad()
    loss = net(torch.ones(2, 4) * (rank + 1)).square().mean()
    fault()
    loss.backward()
    optimizer.step()
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=('replicate', 'shard'))
hurt, spared = build(), build()
step(*hurt); step(*spared)
"""


def on_gloo(*values):
    """NCCL has no tags, no receive from any source and no CPU, and refuses a view with strides."""
    return pytest.param(*values, marks=pytest.mark.gloo_only)


@pytest.mark.parametrize(
    ("wait", "op"),
    [
        ("dist.barrier()", "barrier"),
        ("dist.recv(torch.ones(1), 2)", "recv"),
        ("dist.new_group()", "new_group"),
    ],
)
def test_a_rank_raises_while_others_wait(four, wait, op):
    four.run("kept = rank")
    cell = four.fail(f"if rank == 2: 1 / 0\n{wait}", "ZeroDivisionError")
    count = cell.reply["execution_count"]
    assert cell.traceback.startswith("[rank 2] ZeroDivisionError: division by zero\n")
    assert cell.traceback.endswith(
        f"\n[ranks 0-1,3] were waiting for rank 2 in {op} (cell {count}, line 2: {wait}) and were released.\n"
        "The process group is ready again. Variables are kept."
    )
    assert cell.text == ""
    four.run("assert kept == rank; dist.barrier(dist.new_group())")
    four.check_group()


@pytest.mark.parametrize(
    "options",
    ["", "find_unused_parameters=True", "static_graph=True", "gradient_as_bucket_view=True"],
)
@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_ddp_trains_on_after_a_failure_before_backward(two, options, steps_before):
    two.run(DDP_MODEL.format(options) + f"for _ in range({steps_before}): step()")
    cell = two.fail("step(lambda: 1 / rank)", "ZeroDivisionError")
    assert "[rank 1] was waiting for rank 0 in all_reduce" in cell.traceback
    assert "loss.backward()" in cell.traceback and "different weights" not in cell.traceback
    two.run(TRAINS)


def test_a_released_backward_is_never_shown_as_a_ranks_own_error(two):
    # A callback on each bucket's future keeps gloo from marking its Work as failed.
    two.run(
        DDP_MODEL.format("") + "def hook(state, bucket):\n"
        "    done = dist.all_reduce(bucket.buffer(), async_op=True).get_future()\n"
        "    result = done.then(lambda done: done.value()[0])\n"
        "    done.then(lambda _: time.sleep(0.3))\n"
        "    return result\n"
        "model.register_comm_hook(None, hook)"
    )
    cell = two.fail("step(lambda: 1 / rank)", "ZeroDivisionError")
    assert "[rank 1] was waiting" in cell.traceback and "RuntimeError" not in cell.traceback


def test_ddp_trains_on_after_a_failure_inside_backward_and_keeps_its_hook(two):
    two.run(
        DDP_MODEL.format("bucket_cap_mb=1e-5")
        + "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\ncalls = []\n"
        "def hook(state, bucket): calls.append(1); return allreduce_hook(None, bucket)\n"
        "model.register_comm_hook(None, hook); step(); step()"
    )
    two.run("handle = model.module[0].weight.register_hook(lambda grad: grad * (1 / rank))")
    two.fail("step()", "ZeroDivisionError")
    two.run("handle.remove(); calls.clear()" + TRAINS + "assert calls")


def test_a_forward_still_gets_its_backward_after_an_unrelated_repair(two):
    two.run("model = DDP(nn.Linear(1, 1)); loss = model(torch.tensor([rank + 1.0])).sum()")
    two.fail("%%rank 0\ndist.barrier()", "CollectiveDeadlock")
    assert two.run("loss.backward(); model.module.weight.grad.item()").text == "1.5\n"


def test_replicas_that_a_failure_moved_apart_are_named_and_can_be_evened(two):
    two.run(DDP_MODEL.format("") + "step(); step(); model(torch.randn(3, 4)).sum().backward()")
    cell = two.fail("%rank 0 optimizer.step()\ndist.barrier(); 1 / 0", "ZeroDivisionError")
    assert "The replicas of `model` now have different weights (rank 0 / rank 1)" in cell.traceback
    two.run("%ddp copy model optimizer --from 0 --to all")
    two.run(TRAINS)


def test_a_wrapped_model_is_named_and_a_replaced_one_is_not_told_again(two):
    two.run(DDP_MODEL.format("") + "outer = nn.Sequential(model); del model")
    cell = two.fail("1 / rank; outer[0].module[0].bias.data += 1", "ZeroDivisionError")
    assert "The replicas of `outer` now have different weights" in cell.traceback
    two.run("lingering, outer = [outer], None")
    assert "different weights" not in two.fail("1 / rank", "ZeroDivisionError").traceback
    cell = two.fail("1 / rank; lingering[0][0].module[0].bias.data += 1", "ZeroDivisionError")
    assert "The replicas of a DDP model" in cell.traceback


@NEEDS_HSDP
def test_fsdp_and_its_mesh_train_on_as_if_nothing_had_happened(four):
    four.run(SHARDED)
    four.fail("step(*hurt, lambda: 1 / (rank - 1))", "ZeroDivisionError")
    four.run("hook = hurt[0][1].register_forward_hook(lambda *_: None if rank != 3 else 1 / 0)")
    four.fail("step(*hurt)", "ZeroDivisionError")
    four.run("hook.remove()")
    cell = four.fail("%%rank 0\nhurt[0][0].weight.full_tensor()", "CollectiveDeadlock")
    assert "on the group of ranks 0-1" in cell.traceback
    four.run(
        "step(*hurt); step(*spared)\n"
        "for a, b in zip(hurt[0].parameters(), spared[0].parameters()):\n"
        "    assert torch.equal(a.full_tensor(), b.full_tensor())"
    )


@NEEDS_HSDP
def test_a_sharded_model_that_only_some_ranks_stepped_is_reported(four):
    four.run(SHARDED + "hurt[0](torch.ones(2, 4)).sum().backward()")
    cell = four.fail("%%rank 0-2\nhurt[1].step(); 1 / 0", "ZeroDivisionError")
    assert "ranks 0-2 stopped after step 2; rank 3 stopped after step 1" in cell.traceback
    assert "no copy can even them" in cell.traceback and "%ddp copy" not in cell.traceback
    four.run("assert all(p.grad is not None for p in hurt[0].parameters())")
    cell = four.fail("%%rank 3\nhurt[1].step(); 1 / 0", "ZeroDivisionError")
    assert "All ranks stopped after step 2 of `hurt[1]`" in cell.traceback


def test_ranks_that_compute_get_a_moment_and_then_an_interrupt(four):
    cell = four.fail(
        "1 / rank\ntime.sleep(0.1 if rank == 1 else 600)\ndone = True", "ZeroDivisionError"
    )
    assert re.search(
        r"\[ranks 2-3\] were interrupted at cell \d+, line 2: time.sleep", cell.traceback
    )
    assert four.run("if 'done' in dir(): print('done')").stdout == "[rank 1] done\n"


@pytest.mark.parametrize(
    ("setting", "header"), [("--no-keep-going", "%%rank all --keep-going\n"), ("--keep-going", "")]
)
def test_keep_going_lets_them_run_until_they_need_the_failed_rank(two, setting, header, tmp_path):
    two.run(f"%ddp start {setting}")
    wait = f"time.sleep(2)\n{until_exists(tmp_path / 'seen')}"  # past the usual second
    cell = two.submit(f"{header}1 / rank\n{wait}\nprint('got here')\ndist.barrier()")
    two.until(lambda: "ZeroDivisionError" in cell.text)
    assert not cell.stdout
    (tmp_path / "seen").touch()
    assert two.failed(cell, "ZeroDivisionError").text == "[rank 1] got here\n"
    two.run("%ddp start --no-keep-going")
    two.check_group()


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("if rank: dist.barrier()", "rank 1 waits in barrier for rank 0"),
        ("for _ in range(2 + rank): step()", "with model.join():"),
        ("%%rank 0\nmodel(torch.randn(3, 4))", "use model.module"),
        ("%%rank 0\ndist.new_group([0, 1])", "Call new_group on all ranks"),
        ("%%rank 1\ndist.recv(torch.ones(1), 0)", "rank 1 waits in recv for rank 0"),
        on_gloo("%%rank 1\ndist.recv(torch.ones(1))", "rank 1 waits in recv for rank 0"),
        on_gloo("%%rank 1\ndist.monitored_barrier()", "waits in monitored_barrier"),
        ("if not rank: dist.recv(torch.ones(1), 1)\ndist.barrier()", "cycle: rank 0 -> rank 1"),
        ("if not rank: dist.recv(torch.ones(1), 1)\nstep()", "cycle: rank 0 -> rank 1"),
        (
            "t = torch.ones(99_999)\nfor sender in (0, 1): (dist.send if rank == sender else dist.recv)(t, 1 - rank)\n"
            "dist.send(t, 1 - rank); dist.recv(t, 1 - rank)",
            "Let one side send first",
        ),
        (
            "%%rank 1\ndist.all_reduce(torch.ones(1), async_op=True).get_future().wait()",
            "waits in all_reduce",
        ),
        (
            "%%rank 1\ntorch.futures.wait_all([dist.barrier(async_op=True).get_future().then(id)])",
            "waits in barrier",
        ),
        (
            "%%rank 1\nfrom torch.distributed._functional_collectives import all_reduce\n"
            "all_reduce(torch.ones(1), 'sum', dist.group.WORLD) + 1",
            "waits in all_reduce",
        ),
        (
            "%%rank 1\nw = dist.barrier(async_op=True)\nwhile not w.is_completed(): time.sleep(0.01)",
            "waits in barrier",
        ),
        (
            "%%rank 1\nwhile True:\n    try: dist.barrier()\n    except Exception: pass",
            "waits in barrier",
        ),
        (
            "%%rank 1\nt = threading.Thread(target=dist.barrier); t.start(); t.join()",
            "rank 0 never did",
        ),
        ("%%rank 0\nDDP(nn.Linear(1, 1))", "waits in all_gather"),
        ("dist.send(torch.ones(1), 1 - rank)", "cycle: rank 0 -> rank 1 -> rank 0"),
        on_gloo(
            "dist.recv(torch.ones(1), 0, tag=1) if rank else dist.send(torch.ones(1), 1)",
            "recv with tag 1",
        ),
        ("dist.barrier(side) if rank else dist.barrier()", "in the same order"),
        ("step(lambda: rank and dist.barrier(side))", "cycle"),
        (
            "dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)\n"
            "if not rank: w = dist.isend(torch.ones(1), 1)",
            "rank 0 issued send, and rank 1 never did",
        ),
    ],
)
def test_deadlocks(two, code, said):
    two.run(DDP_MODEL.format("") + "side = dist.new_group(); step()")
    two.run("import zmq; zmq.Frame(bytes(1 << 20), copy=False);")  # its thread is not the user's
    cell = two.fail(code, "CollectiveDeadlock")
    assert said in cell.traceback
    if "different weights" in cell.traceback:
        two.run("%ddp copy model optimizer --from 0 --to 1")
    two.run(
        TRAINS + "dist.barrier(side); dist.barrier(dist.new_group()); dist.destroy_process_group()"
    )


def test_a_failure_inside_a_coalescing_block_does_not_swallow_later_collectives(two):
    two.fail("with dist._coalescing_manager(): 1 / 0", "ZeroDivisionError")
    two.check_group()


def test_a_subgroup_is_repaired_although_the_cell_destroyed_the_default_group(two):
    code = "g = dist.new_group()\ntry: 1 / rank; dist.barrier(g)\nfinally: dist.destroy_process_group()"
    assert "ready again" in two.fail(code, "ZeroDivisionError").traceback
    two.run("dist.barrier(g)")


def test_a_stray_collective_never_pairs_with_a_later_one(two):
    two.fail(
        "if rank == 0: stray = dist.all_reduce(torch.tensor([100.0]), async_op=True)",
        "CollectiveDeadlock",
    )
    two.check_group()
    assert "abandoned" in two.fail("%%rank 0\nstray.wait()", "CollectiveDeadlock").reply["evalue"]


def test_an_error_that_a_finally_block_hid_is_shown(two):
    code = "try:\n    1 / rank; dist.all_reduce(torch.ones(1))\nfinally:\n    dist.barrier()"
    for _ in range(8):  # the barrier may return, be refused or be aborted
        traceback = two.fail(code, "CollectiveMismatch").traceback
        assert re.search(r"\[rank 0\] (got there while handling )?ZeroDivisionError", traceback)


@pytest.mark.parametrize(
    ("call", "odd", "usual"),
    [
        (
            "dist.barrier() if odd else dist.all_reduce(t)",
            "barrier()",
            "all_reduce(float32[6], SUM)",
        ),
        ("dist.all_reduce(t.int() if odd else t)", "int32[6]", "float32[6]"),
        ("dist.all_reduce(t.view(2, 3) if odd else t.view(3, 2))", "[2, 3]", "[3, 2]"),
        ("dist.all_reduce(t, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)", "MAX", "SUM"),
        ("dist.broadcast(t, 2 if odd else 0)", "root 2", "root 0"),
        on_gloo(
            "dist.all_reduce(t.view(3, 2).T if odd else t.view(2, 3))", "strides [1, 2]", "[2, 3],"
        ),
        (
            "dist.all_reduce(t.int() if odd else t)\nfor _ in range(50): dist.barrier()",
            "int32",
            "float32",
        ),
    ],
)
def test_mismatches(four, call, odd, usual):
    cell = four.fail(f"t, odd = torch.ones(6), rank == 2\n{call}", "CollectiveMismatch")
    rows = dict(
        re.findall(r"^(\[rank.*?\]) +(.*?) +cell \d+, line 2", cell.traceback, re.MULTILINE)
    )
    assert odd in rows.pop("[rank 2]")
    [others] = rows.values()  # a slow rank may be stopped before it has called
    assert usual in others
    four.check_group()


@pytest.mark.parametrize("afterwards", ["", "for _ in range(50): dist.barrier()"])
def test_an_all_to_all_that_leaves_part_of_its_output_unwritten(four, afterwards):
    cell = four.fail(
        "expected = [2, 2, 2, 3 if rank == 1 else 2]\n"
        "dist.all_to_all_single(torch.ones(sum(expected), 5), torch.ones(8, 5), expected)\n"
        + afterwards,
        "CollectiveMismatch",
    )
    assert cell.reply["evalue"].endswith("rank 3 sends 10 element(s) to rank 1, which expects 15")
    assert "sends [10, 10, 10, 10], receives [10, 10, 10, 15]" in cell.traceback
    four.check_group()


@pytest.mark.gloo_only
def test_a_view_that_gloo_would_misread_gets_a_warning(two):
    cell = two.run(
        "t = torch.ones(4, 4)\ndist.all_reduce(t[1]); dist.all_reduce(t.T); dist.all_reduce(t[:1, 2])"
    )
    assert cell.stderr == ""
    for view in ("t[:, 0]", "t[:, :2]", "t[0].expand(2, 4)"):
        cell = two.run(f"dist.broadcast({view}, 0)")
        assert cell.stderr.startswith("[ranks 0-1] UserWarning: broadcast got a view whose")
        assert f"line 1: dist.broadcast({view}, 0)" in cell.stderr


@pytest.mark.parametrize("source", [0, on_gloo(None)])
def test_a_message_of_the_wrong_dtype(two, source):
    two.fail(
        f"dist.recv(torch.ones(2).int(), {source}) if rank else dist.send(torch.ones(2), 1)",
        "CollectiveMismatch",
    )
    two.check_group()


def test_garbage_stops_a_cell_that_would_run_for_ever(two):
    two.fail(
        "dist.all_reduce(torch.ones(2).int() if rank else torch.ones(2))\nwhile True: dist.barrier()",
        "CollectiveMismatch",
    )


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("dist.all_reduce(t)", "float32[5000]"),
        ("dist.send(t, 0) if rank else dist.recv(t, 1)", "float32[5000]"),
        ("dist.all_to_all_single(t.repeat(2), t.repeat(2))", "float32, sends [5000, 5000]"),
    ],
)
def test_with_check_no_rank_dies_over_sizes(two, call, said):
    two.run("%ddp start --check\nkept = 1; dist.barrier()")
    cell = two.fail(f"t = torch.ones(5000 if rank else 5); {call}", "CollectiveMismatch")
    assert said in cell.traceback and "RankDied" not in cell.traceback
    two.check_group()
    two.run("%ddp start --no-check\nkept")


HEALTHY = {
    "subgroup": [
        "pair = dist.new_group([0, 1])",
        "%%rank 0,1\ntime.sleep(rank); dist.barrier(pair)",
    ],
    "subgroup made by its members": [
        "%%rank 2,3\ndist.barrier(dist.new_group([2, 3]))",
        "dist.barrier(dist.new_group())",
    ],
    "subgroup destroyed unevenly": [
        "g = dist.new_group(); dist.barrier(g)",
        "%%rank 0\ndist.destroy_process_group(g)",
    ],
    "join": [
        "m = DDP(nn.Linear(1, 1))\nwith m.join():\n    for _ in range(1 + rank): m(torch.ones(1)).backward(); time.sleep(0.2)"
    ],
    "a backend called directly on one rank": [
        "t, backend = torch.ones(1), dist.group.WORLD._get_backend(device)\n"
        "time.sleep(rank == 1); dist.all_reduce(t) if rank else backend.allreduce([t]).wait(); assert t == 4"
    ],
    "awaited later": [
        "t = torch.ones(1); w = dist.all_reduce(t, async_op=True)\n"
        "r, s = [call(torch.ones(1), rank ^ 1) for call in (dist.irecv, dist.isend)[:: 1 if rank % 2 else -1]]",
        "w.wait(); r.wait(); s.wait(); assert t == 4",
    ],
    "thread": [
        "def later(): time.sleep(rank * 0.4); dist.barrier(g)\ng = dist.new_group(); t = threading.Thread(target=later); t.start()",
        "t.join()",
    ],
    "async_save": [
        "import torch.distributed.checkpoint as dcp\nsaving = dcp.async_save({'w': torch.ones(99)}, checkpoint_id='saved', process_group=dist.new_group(backend='gloo'))",
        "saving.result(); assert os.path.exists('saved/.metadata')",
    ],
    "caught": [
        "try: 1 / rank\nexcept ZeroDivisionError: time.sleep(1.2)\ndist.barrier()",
        "try: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)\nexcept (RuntimeError, ValueError): pass",
    ],
    "any source": [
        "dist.send(torch.ones(1), 0) if rank else [time.sleep(0.3) or dist.recv(torch.ones(1)) for _ in range(3)]"
    ],
    "any source, with another receive open": [
        "if rank == 1: dist.send(torch.ones(1), 0, tag=7); dist.barrier(); dist.send(torch.ones(3).int(), 0, tag=7)\n"
        "elif rank: dist.barrier()\n"
        "else: first = dist.irecv(torch.ones(1), tag=7); dist.barrier(); second = dist.irecv(torch.ones(3).int(), 1, tag=7)",
        "%rank 0 first.wait(); second.wait()",
    ],
    "uneven by design": [
        "dist.all_to_all_single(torch.ones(8), *([torch.ones(4, 2), [2] * 4, [1] * 4] if rank else [torch.ones(8)]))\n"
        "dist.all_to_all_single(torch.ones(10), torch.ones(4 * (rank + 1)), [1, 2, 3, 4], [rank + 1] * 4)\n"
        "out = [None] * 4; dist.all_gather_object(out, 'x' * rank); dist.gather_object(rank, out if rank == 1 else None, 1)\n"
        "dist.scatter_object_list([None], out if rank == 1 else None, 1); dist.reduce(torch.ones(1), 2)\n"
        "dist.broadcast(torch.ones(1) if rank else torch.ones(()), 0)\n"
        "dist.all_gather_into_tensor(torch.ones(4), torch.ones(1)); dist.reduce_scatter_tensor(torch.ones(1), torch.ones(4))\n"
        "for w in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(1), rank ^ 1) for op in (dist.isend, dist.irecv)]): w.wait()"
    ],
}


@pytest.mark.parametrize(
    "name", [on_gloo(name) if "any source" in name else name for name in HEALTHY]
)
def test_healthy_code_is_untouched(four, name):
    for code in HEALTHY[name]:
        four.run(code)
    four.check_group()
    four.run("dist.destroy_process_group()")


@pytest.mark.gloo_only  # all groups on NCCL are aborted together
def test_a_failure_leaves_another_groups_background_work_alone(two):
    two.run(
        "g, go, total = dist.new_group(), threading.Event(), torch.ones(1)\n"
        "def later(): rank and go.wait(); dist.all_reduce(total, group=g)\n"
        "thread = threading.Thread(target=later); thread.start()"
    )
    two.fail("1 / rank; dist.barrier()", "ZeroDivisionError")
    assert two.run("go.set(); thread.join(); total.item()").text == "2.0\n"


def test_a_slow_rank_gets_a_note_and_is_waited_for(two, tmp_path):
    flag = tmp_path / "go"
    cell = two.submit(
        f"while rank and not os.path.exists({str(flag)!r}): time.sleep(0.05)\ndist.barrier()"
    )
    two.until(lambda: "is at" in cell.text)
    assert re.match(
        r"\[rank 0\] has waited 1\d s for rank 1 in barrier .*\n\[rank 1\] is at cell \d+, line 1",
        cell.text,
    )
    flag.touch()
    assert two.finish(cell).reply["status"] == "ok"
    assert cell.outputs == []


def test_a_reduce_scatter_averages_or_refuses_and_never_sums_instead(two):
    two.run("""part, whole = torch.zeros(1), torch.tensor([1.0, 3.0]) * (rank + 1)
scatter = getattr(dist, 'reduce_scatter_single', None) or dist.reduce_scatter_tensor
scatter(part, whole, op=dist.ReduceOp.AVG, async_op=True).wait()
assert part.item() == [1.5, 4.5][rank] and whole.tolist() == [rank + 1, 3 * rank + 3]
from torch.distributed import _functional_collectives as functional
assert functional.reduce_scatter_tensor(whole, 'avg', 0, dist.group.WORLD).item() == part.item()
mean = whole.clone(); dist.all_reduce(mean, dist.ReduceOp.AVG); assert mean.tolist() == [1.5, 4.5]
scatter(part, whole); assert part.item() == [3, 9][rank]""")
    largest = "scatter(part, whole, op=dist.ReduceOp.MAX); assert part.item() == [2, 6][rank]"
    if metadata.version("torch").startswith(("2.7.", "2.8.")) and not NCCL:
        assert "would sum instead" in two.fail(largest, "RuntimeError").reply["evalue"]
    else:
        two.run(largest)
    two.check_group()
