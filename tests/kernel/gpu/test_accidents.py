"""Running out of memory, device-side asserts, and what makes NCCL's abort hang."""

import re

import pytest
from harness import IMPORTS, ON_GPUS, SIMULATED, Kernel

pytestmark = [pytest.mark.gpu, pytest.mark.nccl_core]
simulated = pytest.mark.skipif(not SIMULATED, reason="needs the simulator")

SETUP = """
torch.set_default_device(device)
def build():
    torch.manual_seed(0); model = DDP(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 1)))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
def step(model, opt, index=None):
    opt.zero_grad(); model(torch.tensor([rank if index is None else index])).sum().backward(); opt.step()
def assert_as_after(model, steps):
    twin, its = build()
    for _ in range(steps): step(twin, its)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
model, opt = build()
for _ in range(2): step(model, opt)
"""
# 100 MB are free, whatever the card.
FILLED = """
def megabytes(n): return torch.empty(n << 20, dtype=torch.uint8)
torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (100 << 20)) / torch.cuda.mem_get_info()[1])
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("nb"), SIM_TRACE="1", **ON_GPUS) as running:
        yield running


@pytest.fixture
def kernel(shared, tmp_path):
    shared.run(f"%ddp restart --save-dir {tmp_path}\n{IMPORTS}{SETUP}")
    return shared


def test_after_running_out_of_memory_the_same_cell_runs_with_a_smaller_batch(kernel):
    kernel.run(f"""{FILLED}
cache = {{'features': megabytes(10)}}
def work(size):
    batch = megabytes(size); outputs = [batch.clone() for _ in range(1 + rank)]
    step(model, opt); torch.cuda.synchronize()""")
    cell = kernel.fail("work(40)", "OutOfMemoryError")
    assert re.search(
        r"\[rank 0\] holds 94 MB on the GPU: `batch` in work\(\) 42 MB; ", cell.traceback
    )
    assert re.search(r"\[rank 1\] holds \d+ MB on the GPU: .*`cache` 10 MB", cell.traceback)
    kernel.run("work(24); assert_as_after(model, 3)")


def test_a_debugger_sees_the_tensors_first_and_the_frames_afterwards(kernel):
    kernel.run(f"{FILLED}def work(note): batch = megabytes(60); 1 / rank; dist.barrier()")
    kernel.fail("work('hello')", "ZeroDivisionError")

    def debug():
        cell = kernel.submit("%debug", allow_stdin=True)
        kernel.answer("p note, getattr(batch, 'shape', batch)")
        kernel.answer("q")
        return kernel.finish(cell).text

    assert "('hello', torch.Size([62914560]))" in debug() and "torch.Size" in debug()
    kernel.run("assert torch.cuda.memory_allocated() < 2**25")
    assert "('hello', <Tensor [62914560], freed when the next cell began>)" in debug()


def test_a_stop_leaves_no_memory_in_a_traceback(kernel):
    kernel.run(
        f"{FILLED}def work(seconds): batch = megabytes(60); print('now'); time.sleep(seconds); batch"
    )
    cell = kernel.submit("work(600)")
    kernel.until(lambda: "now" in cell.text and "[rank" not in cell.text)
    kernel.interrupt()
    kernel.failed(cell, "KeyboardInterrupt")
    kernel.run("work(0)")


def test_a_functions_own_model_outlives_its_frames_until_it_runs_again(kernel):
    kernel.run(f"""{FILLED}
def main(size):
    net, its = build(); net.register_buffer('big', megabytes(60), persistent=False); net.broadcast_buffers = False
    for _ in range(3): step(net, its)
    batch = megabytes(size)""")
    cell = kernel.fail("main(60)", "OutOfMemoryError")
    assert "is kept as `_kept.net`, `_kept.its`" in cell.traceback
    kernel.fail("main(1, typo=2)", "TypeError")
    kernel.run("step(_kept.net, _kept.its); assert_as_after(_kept.net, 4)")
    assert "`_kept` was freed" in kernel.run("main(1)").stderr


def test_a_model_that_a_variable_holds_is_freed_with_that_variable(kernel):
    cell = kernel.fail("def work(model, opt): 1 / 0\nwork(model, opt)", "ZeroDivisionError")
    assert "_kept" not in cell.traceback
    kernel.run(
        "import gc, weakref; it = weakref.ref(model); del model, opt; gc.collect(); assert not it()"
    )


def test_an_assert_on_all_ranks_is_told_once_with_the_way_back_and_the_true_line(kernel):
    kernel.run("%ddp save good")
    cell = kernel.attempt("step(model, opt, 9)\ntorch.ones(1).item()")
    assert "Ranks 0-1 have lost every tensor on their GPU" in cell.traceback
    assert "`%ddp resume` rebuilds all ranks from the save `good`" in cell.traceback
    assert "are kept" not in cell.traceback and "could not be" not in cell.traceback
    assert cell.text.count("Assertion") == 1 and "frame #" not in cell.text, cell.text
    assert "are kept" not in kernel.attempt("torch.ones(1)").traceback
    kernel.run("assert torch.ones(1, device='cpu').item()")
    [option] = re.findall(r"`(--env \S+)`", cell.traceback)
    kernel.run(f"%ddp resume {option}")
    kernel.run("assert_as_after(model, 2)")
    blocking = kernel.attempt("step(model, opt, 9)").traceback
    assert "torch.embedding(" in blocking and "such an error late" not in blocking
    kernel.run("%ddp restart --env CUDA_LAUNCH_BLOCKING=0")


@simulated
def test_after_an_assert_on_one_rank_the_others_state_brings_the_run_back(kernel):
    cell = kernel.attempt("for i in range(5): step(model, opt, 9 if (i, rank) == (2, 1) else None)")
    assert cell.traceback.startswith("[rank 1] AcceleratorError: CUDA error: device-side assert")
    assert (
        "Rank 1 has lost every tensor" in cell.traceback and "variables of rank 0" in cell.traceback
    )
    assert "from the live state, and loses no step" in cell.traceback
    kernel.run("%ddp resume")
    kernel.run("step(model, opt); assert_as_after(model, 5)")


@simulated
def test_an_assert_that_no_call_has_heard_of_still_fails_its_own_cell(kernel):
    cell = kernel.attempt("rows = model.module[0](torch.tensor([9 * rank]))")
    assert cell.ename == "AcceleratorError" and "Rank 1 has lost" in cell.traceback
    later = kernel.attempt("step(model, opt)").traceback + kernel.attempt("1 / rank").traceback
    assert "its connection or its GPU" in later and "kind of model" not in later
    kernel.run("on_the_cpu = 7")
    kernel.run("%ddp resume")
    kernel.run("assert on_the_cpu == 7; assert_as_after(model, 2)")


GRAPH = """
weight = nn.Parameter(torch.ones(2)); weight.grad = torch.ones(2); plain = torch.optim.SGD([weight], 0.25)
def capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): weight.grad.fill_(1); dist.all_reduce(weight.grad); plain.step()
    return graph
graph = capture(); graph.replay(); assert weight.tolist() == [0.5, 0.5]
"""


def test_a_graph_that_holds_a_collective_is_emptied_for_an_abort_and_named(kernel):
    kernel.run(
        GRAPH
        + "local = torch.cuda.CUDAGraph(); t = torch.zeros(1)\nwith torch.cuda.graph(local): t += 1"
    )
    cell = kernel.fail("1 / rank; dist.barrier()", "ZeroDivisionError")
    assert "\n`graph` must be captured again" in cell.traceback
    kernel.run(
        "local.replay(); graph = capture(); graph.replay(); assert (t.item(), weight[0].item()) == (1, 0)"
    )


def test_a_replayed_step_is_taken_by_all_ranks_or_none(kernel):
    kernel.run(GRAPH)
    cell = kernel.fail(
        "for i in range(9): 1 / (rank or 2 - i); graph.replay()", "ZeroDivisionError"
    )
    assert "All ranks stopped after step 3 of `plain`" in cell.traceback
    kernel.run("graph.replay(); assert weight.tolist() == [-1, -1]")


def test_a_replay_on_one_rank_gets_a_verdict(kernel):
    kernel.run(
        "t, graph = torch.ones(1), torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): dist.all_reduce(t)"
    )
    cell = kernel.fail("if rank: graph.replay(); t.item()", "CollectiveDeadlock")
    assert "rank 1 waits in all_reduce for rank 0" in cell.traceback
    kernel.check_group()


@simulated
def test_one_slow_abort_among_many_groups_has_the_whole_deadline(kernel):
    kernel.run("""
groups = [dist.new_group([rank_]) for _ in range(20) for rank_ in range(2)]
for group in groups[rank::2]: dist.all_reduce(torch.ones(1), group=group)
os.putenv('SIM_SLOW_ABORT_RANKS', '2'); os.putenv('SIM_SLOW_ABORT_US', '2500000')""")
    assert "ready again" in kernel.fail("1 / rank; dist.barrier()", "ZeroDivisionError").traceback


@simulated
def test_where_torch_aborts_one_by_one_a_message_still_costs_only_its_cell(kernel):
    kernel.run("""
from ddpkernel.rank.compat import c10d
c10d.ABORTS_ONE_BY_ONE = True; os.putenv('SIM_GROUP_ABORT', '0'); t = torch.ones(1)
def exchange(): t.fill_(rank); dist.send(t, 0) if rank else dist.recv(t, 1); assert t == 1""")
    # One of the two has the stuck communicator last.
    for stuck in ("dist.recv(t, 1)", "dist.all_reduce(t)"):
        kernel.fail(f"exchange(); 1 / (1 - rank); {stuck}; t.item()", "ZeroDivisionError")
    kernel.run("exchange()")


def test_nvls_is_off_unless_the_user_chooses_it(kernel):
    kernel.run("assert os.environ['NCCL_NVLS_ENABLE'] == '0'")
    with Kernel(NCCL_NVLS_ENABLE="1", **ON_GPUS) as chosen:
        chosen.run("import os; assert os.environ['NCCL_NVLS_ENABLE'] == '1'")


@simulated
def test_a_subgroup_is_connected_only_when_it_is_used(kernel):
    made = "a communicator of 2 ranks"
    assert made not in kernel.run("used, unused = dist.new_group(), dist.new_group()").text
    assert kernel.run("dist.barrier(used); dist.barrier(used)").text.count(made) == 1


@simulated
def test_no_rank_opens_a_context_on_anothers_gpu(kernel):
    said = kernel.fail("1 / rank; step(model, opt)", "ZeroDivisionError").text
    said += kernel.run(
        "%ddp copy model opt --from 0 --to 1\n%ddp compare model\n%ddp save\n%ddp status"
    ).text
    assert "opens a context" not in said


@simulated
def test_a_profile_with_no_gpu_events_says_so(kernel):
    text = kernel.run("%%ddp profile\nstep(model, opt)").text
    assert "saw no GPU events on ranks 0-1" in text and "No rank holds" not in text


@simulated
def test_a_retry_goes_on_after_an_assert(kernel, tmp_path):
    kernel.run(f"%ddp start --retries 1 --save-every 1\nimport os; mark = {str(tmp_path / 'x')!r}")
    cell = kernel.submit("""
for i in range(4):
    is_bad = i == 2 and not os.path.exists(f'{mark}{rank}')
    if is_bad: open(f'{mark}{rank}', 'w').close()
    step(model, opt, 9 if is_bad else None); torch.ones(1).item()""")
    kernel.finish(cell, 120)
    kernel.run("%ddp start --retries 0 --save-every auto")
    assert not cell.ename and "Trying again (1 of 1)" in cell.stdout, cell.traceback
    kernel.run("assert_as_after(model, 6)")
