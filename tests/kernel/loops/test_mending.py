"""What the user may do between an accident and `%ddp continue`, and what it says."""

import re

import pytest
from loops import LOOPS

DATA = """
class Rows(Dataset):
    def __init__(self): self.bad, self.loaded = set(), []
    def __len__(self): return 16
    def __getitem__(self, i):
        if i in self.bad: raise ValueError(f'bad row {i}')
        print(i, file=open(f'loaded {rank}', 'a'))
        return torch.full((4,), float(i))
rows, seen, fault = Rows(), [], None
loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, shuffle=False), num_workers=WORKERS)
open(f'loaded {rank}', 'w').close()
"""
TRAIN = """\
for epoch in range(2):
    for i, x in enumerate(tqdm(loader, disable=True)):
        opt.zero_grad()
        loss = model(x.to(device)).square().mean()
        if fault == (epoch, i, rank):
            raise ValueError('planted')
        loss.backward()
        opt.step()
        sched.step()
        seen.append(int(x[0, 0]) // 4)
print('done', seen)
"""
WHOLE = "done [0, 1, 2, 3, 0, 1, 2, 3]\n"


def set_up(kernel, workers=0):
    kernel.run("%reset -f\n%ddp save --every off")
    kernel.run(LOOPS["epochs"].cells()[0] + DATA.replace("WORKERS", str(workers)))


def failed_at_batch_2(kernel, train=TRAIN):
    set_up(kernel)
    return kernel.fail(f"fault = 1, 2, 1\n{train}", "ValueError").traceback


def test_the_error_ends_with_the_one_command_which_runs_the_rest_of_the_cell(kernel):
    said = failed_at_batch_2(kernel, TRAIN + "!echo after\nprint('last')")
    assert said.endswith("\n`%ddp continue` goes on from epoch 1, batch 2 (step 6).")
    assert re.search(r"\n----> 7 +raise ValueError\('planted'\)\n", said)  # IPython 8 dedents it
    assert said.count("%ddp") == 1 and "zero_grad" not in said.rpartition("planted")[2]
    cell = kernel.run("fault = None\n%ddp continue")
    first = "Going on from epoch 1, batch 2 (step 6), with your changes to `fault`.\n"
    assert cell.stdout.replace("\r", "") == f"{first}{WHOLE}after\nlast\n"
    assert "nothing to continue" in kernel.fail("%ddp continue", "UsageError").traceback


def test_looking_costs_nothing_and_what_was_changed_on_purpose_stays(kernel):
    state = "print(digest(model, opt, torch.rand(1)))"
    set_up(kernel)
    kernel.run(
        TRAIN.replace(
            "        opt.zero",
            "        if (epoch, i) == (1, 2): opt.param_groups[0]['eps'] = 0.5\n        opt.zero",
        )
    )
    expected = kernel.run(state).stdout
    failed_at_batch_2(kernel)
    kernel.run("""
for epoch, x in enumerate(loader): model(x.to(device)).sum().backward()
model.eval(); fault = None; opt.param_groups[0]['eps'] = 0.5""")
    assert kernel.run("%ddp continue").stdout.endswith(WHOLE)
    assert kernel.run(state).stdout == expected


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "repair",
    ["rows.bad.clear()", "loader = DataLoader(Rows(), 2, sampler=loader.sampler)"],
    ids=["in place", "anew"],
)
def test_a_repaired_dataset_is_used(kernel, workers, repair):
    set_up(kernel, workers)
    kernel.fail(f"rows.bad.add(9)\n{TRAIN}", "ValueError")
    assert "bad row 9" in kernel.fail("%ddp continue", "ValueError").traceback
    assert kernel.run(f"{repair}\n%ddp continue").stdout.endswith(WHOLE)


@pytest.mark.parametrize("workers", [0, 1])
def test_skip_leaves_out_the_batch_that_failed_on_all_ranks(kernel, workers):
    set_up(kernel, workers)
    kernel.fail(f"rows.bad.add(9)\n{TRAIN}", "ValueError")
    cell = kernel.fail("%ddp continue --skip", "ValueError")  # in the next epoch
    assert cell.stdout == "Going on from epoch 0, batch 2 (step 2), without batch 2.\n"
    assert kernel.run("%ddp continue --skip").stdout.endswith("done [0, 1, 3, 0, 1, 3]\n")


def test_skip_is_refused_once_the_step_has_been_taken(kernel):
    set_up(kernel)
    kernel.fail(TRAIN.replace("// 4)", "// 4 + extra)"), "NameError")
    assert "no batch to skip" in kernel.fail("%ddp continue --skip", "UsageError").traceback
    said = kernel.run("extra = 0\n%ddp continue").stdout
    assert said == f"Going on from epoch 0, batch 0, line 10 (step 1).\n{WHOLE}"


def test_stop_comes_at_the_top_of_an_iteration_and_no_batch_is_loaded_again(kernel, folder):
    set_up(kernel)
    kernel.run("import time; pause = 0.1")
    cell = kernel.submit(
        TRAIN.replace("range(2)", "range(50)").replace(
            "// 4)", "// 4); time.sleep(pause); print('.')"
        )
    )
    kernel.until(lambda: "." in cell.text)
    kernel.interrupt()
    assert "line 2: for i, x in" in kernel.failed(cell, "KeyboardInterrupt").traceback
    kernel.run("pause = 0\n%ddp continue")
    assert (folder / "loaded 1").read_text().split() == [*map(str, range(1, 16, 2))] * 50


@pytest.mark.parametrize("length", ["raise NotImplementedError", "return 1"])
def test_stop_and_saves_ask_nothing_of_a_length_that_is_no_use(kernel, length):
    set_up(kernel)
    cell = kernel.submit(f"""%ddp save --every 2
class Endless:
    def __len__(self): {length}
    def __iter__(self): return (torch.ones(2, 4) for _ in iter(int, 1))
for x in Endless():
    opt.zero_grad(); model(x.to(device)).sum().backward(); opt.step(); seen.append(1)
    if len(seen) == 5: print('trained')""")
    kernel.until(lambda: "trained" in cell.text or cell.reply)
    kernel.interrupt()
    assert "line 5: for x in Endless()" in kernel.failed(cell, "KeyboardInterrupt").traceback


@pytest.mark.parametrize(
    "mend",
    [
        "rows.bad = {}",
        "rows = Rows(); rows.bad = {}; loader = DataLoader(rows, 2, sampler=loader.sampler)",
    ],
)
def test_after_a_continue_that_fails_on_its_way_in_the_next_mend_counts(kernel, mend):
    train = "calls = 0\n" + TRAIN.replace("opt.zero_grad()", "opt.zero_grad(); calls += 1")
    failed_at_batch_2(kernel, train)
    kernel.fail(f"fault = None; {mend.format('range(16)')}\n%ddp continue --skip", "ValueError")
    said = kernel.run(f"{mend.format('()')}\n%ddp continue\nprint(calls)").stdout
    assert "`calls`" not in said and said.endswith(WHOLE + "8\n"), said


def test_a_sharded_models_own_attributes_go_back_and_fsdps_state_is_not_among_them(kernel):
    set_up(kernel)
    kernel.run("""from torch.distributed.fsdp import fully_shard
class Counting(nn.Linear):
    def forward(self, x): self.calls += 1; return super().forward(x)
model = fully_shard(Counting(4, 4).to(device)); model.calls = 0
opt = torch.optim.SGD(model.parameters(), lr=0.01); sched = torch.optim.lr_scheduler.StepLR(opt, 9)""")
    kernel.fail(f"fault = 1, 2, 1\n{TRAIN}", "ValueError")
    assert kernel.run("fault = None\n%ddp continue\nprint(model.calls)").stdout.endswith(
        WHOLE + "8\n"
    )
    before = kernel.run("model.calls, len(vars(model))").text
    kernel.run("%ddp resume")
    assert kernel.run("model.calls, len(vars(model))").text == before


def test_a_function_that_is_defined_again_goes_on_in_its_new_form(kernel):
    function = "def train():\n" + "".join(f"    {line}\n" for line in TRAIN.splitlines())
    set_up(kernel)
    kernel.run(function.replace("// 4)", "// 4 if len(seen) < 5 else oops)"))
    kernel.fail("train()", "NameError")
    kernel.run(
        function.replace("train():", "train(shift=10):\n    factor = 2").replace(
            "// 4)", "// 4 * factor + shift)"
        )
    )
    assert kernel.run("%ddp continue").stdout.endswith("done [0, 1, 2, 3, 0, 12, 14, 16]\n")


def test_an_edited_script_goes_on_in_its_new_form(kernel, folder):
    set_up(kernel)
    script = (
        "def show(x):\n    return int(x[0, 0]) // 4 if len(seen) < 5 else oops\n"
        + TRAIN.replace("int(x[0, 0]) // 4", "show(x)")
    )
    (folder / "edited.py").write_text(script)
    kernel.fail("%run -i edited.py", "NameError")
    (folder / "edited.py").write_text("# mended\n" + script.replace("oops", "9"))
    assert kernel.run("%ddp continue").stdout.endswith("done [0, 1, 2, 3, 0, 9, 9, 9]\n")


def test_running_the_cell_again_is_a_new_run_and_says_what_it_could_have_done(kernel):
    failed_at_batch_2(kernel)
    cell = kernel.run(f"fault = None\n{TRAIN}")
    assert "were stopped at epoch 1, batch 2" in cell.text and "`%ddp continue`" in cell.text
    assert "nothing to continue" in kernel.fail("%ddp continue", "UsageError").traceback


def test_a_model_that_is_made_anew_is_let_go(kernel):
    failed_at_batch_2(kernel)
    kernel.run("import gc, weakref; old = weakref.ref(next(model.parameters()))")
    kernel.run("del model, opt, sched, loss; 1 / 1")
    assert "has been deleted or made anew" in kernel.fail("%ddp continue", "UsageError").traceback
    kernel.run(
        "sys.last_value = sys.last_exc = sys.last_traceback = None; gc.collect(); assert not old()"
    )


def test_what_cannot_be_undone_is_named(kernel):
    train = TRAIN.replace("        if fault", "        bank.add_(1)\n        if fault")
    said = failed_at_batch_2(kernel, f"bank = torch.zeros(2_000_000)\n{train}")
    assert said.endswith("undisturbed run: what the accident did to `bank` can't be undone.")


def test_an_iterator_inside_an_object_is_named_only_if_it_has_moved(kernel):
    # A Gymnasium vector environment keeps one over its last actions.
    held = "envs = {'actions': iter(np.arange(20))}\n"
    assert failed_at_batch_2(kernel, held + TRAIN).endswith("epoch 1, batch 2 (step 6).")
    train = TRAIN.replace("        if fault", "        next(envs['actions'])\n        if fault")
    said = failed_at_batch_2(kernel, held + train)
    assert said.endswith("what the accident did to `envs` can't be undone.")


def test_a_communication_hook_that_keeps_state_is_named(kernel):
    hooks = "from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import *\n"
    hooked = f"{hooks}model.register_comm_hook(PowerSGDState(None), powerSGD_hook)\n"
    said = failed_at_batch_2(kernel, hooked + TRAIN)
    assert said.endswith("run: the state of DDP's communication hook can't go back.")


def test_a_loop_that_cannot_go_on_says_so_at_its_first_save_and_changes_nothing(kernel):
    set_up(kernel)
    train = TRAIN.replace("enumerate(tqdm(loader, disable=True))", "((0, x) for x in loader)")
    cell = kernel.fail("%ddp save --every 1\nfault = 1, 0, 1\n" + train, "ValueError")
    assert cell.text.count("`%ddp continue` can't go on from the save") == 1
    pids = kernel.run("import os; print(os.getpid())").stdout
    assert "Nothing was changed" in kernel.fail("%ddp continue auto-4", "UsageError").traceback
    assert kernel.run("print(os.getpid())").stdout == pids
    assert kernel.run("fault = None\n%ddp continue").stdout.endswith(WHOLE)  # the ranks have it


def test_stop_leaves_the_users_profiler_in_its_place(kernel):
    set_up(kernel)
    cell = kernel.submit("""
def mine(*_): pass
sys.setprofile(mine)
try:
    while True:
        opt.zero_grad(); model(torch.randn(4, 4).to(device)).sum().backward(); opt.step(); print('.')
finally:
    at_the_end = sys.getprofile(); sys.setprofile(None)""")
    kernel.until(lambda: "." in cell.text)
    kernel.interrupt()
    kernel.failed(cell, "KeyboardInterrupt")
    kernel.run("assert at_the_end is mine")


def test_marks_break_no_graph_and_need_nothing_of_ours_in_another_process(kernel, folder):
    set_up(kernel)
    kernel.run("""
import cloudpickle, subprocess
class Cell:
    def step(self, x): return x * 2
def unroll(x, cell):
    for i, scale in enumerate([1, 2]):
        x = cell.step(x) * scale
    n = 0
    while n < 2:
        x, n = cell.step(x), n + 1
    return x
assert '__ddp_marks__' in unroll.__code__.co_names
assert torch.compile(unroll, fullgraph=True, backend='eager')(torch.ones(1), Cell()).item() == 32
code = 'import pickle, sys; f, c = pickle.load(sys.stdin.buffer); print(f(1, c), "ddpkernel" in sys.modules)'
done = subprocess.run([sys.executable, '-c', code], input=cloudpickle.dumps((unroll, Cell())), capture_output=True)
assert done.stdout == b'32 False\\n', done""")


def test_a_loader_with_another_batch_size_goes_on_as_far_through_the_epoch(kernel):
    failed_at_batch_2(kernel)
    cell = kernel.run(
        "fault = None; loader = DataLoader(rows, 4, sampler=loader.sampler)\n%ddp continue"
    )
    assert cell.stdout.endswith("done [0, 1, 2, 3, 0, 1, 2]\n")


def test_a_large_average_that_is_moved_through_data_is_named(kernel):
    train = TRAIN.replace("        if fault", "        ema.weight.data.mul_(0.9)\n        if fault")
    said = failed_at_batch_2(kernel, f"ema = nn.Linear(100, 100)\n{train}")
    assert said.endswith("what the accident did to `ema` can't be undone.")


def test_a_rank_that_has_finished_the_cell_goes_back_for_one_that_failed_in_its_test(kernel):
    test = "model.eval()\nfor x in loader:\n    model(x.to(device)); 1 / (rank - fails)\nprint('tested')"
    set_up(kernel)
    kernel.fail(f"fails = 1\n{TRAIN}{test}", "ZeroDivisionError")
    assert kernel.run("fails = 9\n%ddp continue").stdout.endswith("\ntested\n")


def test_of_several_statements_on_a_line_only_the_right_one_runs_again(kernel):
    """Python 3.10 tells only the line at which a frame stands."""
    set_up(kernel)
    kernel.run("""
def look():
    if fault and len(seen) == 2: raise ValueError
def train():
    for x in loader:
        opt.zero_grad(); model(x.to(device)).sum().backward(); opt.step()
        seen.append('step'); look()
def main():
    seen.append('first'); train(); seen.append('last')""")
    kernel.fail("fault = True; main()", "ValueError")
    assert "may differ" not in kernel.run("fault = None\n%ddp continue").stdout
    assert kernel.run("seen").text == f"{['first', *['step'] * 4, 'last']}\n"


@pytest.mark.parametrize("head", ["for _ in range(4)", "while len(seen) < 4"])
def test_a_loop_on_one_line_finishes_the_iteration_that_failed_after_its_step(kernel, head):
    set_up(kernel)
    kernel.run("""
def update(): opt.zero_grad(); model(torch.randn(2, 4).to(device)).sum().backward(); opt.step()
def look():
    if fault and rank == 1 and len(seen) == 2: raise ValueError""")
    kernel.fail(f"fault = True\n{head}: update(); look(); seen.append(0)", "ValueError")
    assert "may differ" not in kernel.run("fault = None\n%ddp continue").stdout
    assert kernel.run("len(seen), int(opt.state[model.module[0].bias]['step'])").text == "(4, 4)\n"
