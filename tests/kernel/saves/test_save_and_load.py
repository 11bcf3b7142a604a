"""`%ddp save` and `%ddp load`."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import stops
from notebook_runs import ROOT, torchrun
from resumes import BUILD, WRAPS, build, state_at

DDP = BUILD.format(WRAPS["DDP"])


def names(kernel):
    return re.findall(r"\n(\S+) +\d+ +\d+ s ", kernel.run("%ddp load --list").text)


@pytest.mark.parametrize("kind", stops.KINDS)
def test_saving_changes_no_run_and_loading_undoes_it(kernel, kind):
    stops.Trial(kernel, kind, 2)
    kernel.run("def check(step): assert run.step == step and run.state() == expected[step][1]")
    kernel.run(
        "twin.after(9); expected = twin.history; del twin\n%ddp save zero\n%ddp save --every 2"
    )
    assert not kernel.run("run.train(9); check(9)\n%ddp save --every off").stderr
    for name, step in (("zero", 0), ("before-0", 0), ("auto-6", 6)):
        assert "Not brought" not in kernel.run(f"%ddp load {name}").stdout
        kernel.run(f"assert run.step == {step}; run.train(9); check(9)")


def test_an_epochs_end_dropout_and_batch_norm_come_back_exactly(kernel):
    kernel.run("""
from torch.utils.data import DataLoader
torch.set_default_device('cpu'); torch.manual_seed(rank); loader = DataLoader(torch.randn(12, 4), 4, shuffle=True); noise = torch.Generator()
model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device), broadcast_buffers=False)
opt = torch.optim.Adam(model.parameters()); sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
ema, epoch, losses = {name: p.detach().clone() for name, p in model.named_parameters()}, 0, []
def train():
    global epoch
    while epoch < 3:
        for x in loader:
            x = (x + torch.rand(4, generator=noise)).to(device)
            opt.zero_grad(); loss = model(x).square().mean(); losses.append(loss.item()); loss.backward(); opt.step()
            for name, p in model.named_parameters(): ema[name].lerp_(p.detach(), 0.1)
        sched.step(); epoch += 1; torch.rand(1)
    print(losses, [t.tolist() for t in (*model.state_dict().values(), *ema.values())])
%ddp save --every 3""")
    expected = kernel.run("train()\n%ddp save --every off").stdout
    for name in ("auto-6", "before-0"):
        assert kernel.run(f"%ddp load {name}\ntrain()").stdout.endswith(f"`{name}`.\n{expected}")


@pytest.mark.parametrize("kind", ["FSDP2", "FSDP1"])
def test_weights_that_an_evaluation_left_gathered_are_saved_and_loaded(kernel, kind):
    build(kernel, kind, 2)
    evaluate = "with torch.no_grad(): print(model(torch.ones(5)).tolist())"
    before = kernel.run(f"train(2)\n{evaluate}").stdout
    kernel.run(f"%ddp save\ntrain(4)\n{evaluate}\n%ddp load")
    assert kernel.run(evaluate).stdout == before


def test_the_default_device_is_left_as_it_was(kernel):
    """On torch 2.7, asking for it raises once it has been set to None, and accelerate asks."""
    kernel.run(DDP + "before = torch.get_default_device(); train(1)\n%ddp save\n%ddp load")
    kernel.run("%ddp copy model --from 0 --to 1\nassert torch.get_default_device() == before")


def test_what_no_state_dict_has_goes_back_too(kernel):
    kernel.run("""
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
class Centred(nn.Linear):
    def forward(self, x): self.mean.lerp_(x.mean(0), 0.1); return super().forward(x - self.mean)
net = Centred(8, 8); net.register_buffer('mean', torch.zeros(8), persistent=False)
model = DDP(net.to(device)); opt = torch.optim.SGD(model.parameters(), 0.1)
model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5), powerSGD_hook)
def warm(seen=[]): warm.n += 1; seen.append(0); return warm.n + len(seen)
warm.n = 0
def train():
    for _ in range(4):
        opt.zero_grad(); (model(torch.randn(4, 8)).square().mean() / warm()).backward(); opt.step()
    print(net.weight.tolist())
train()
%ddp save one""")
    expected = kernel.run("train()").stdout
    assert kernel.run("%ddp load one\ntrain()").stdout.endswith(expected)


@pytest.mark.parametrize("trains", [True, False])
def test_a_model_that_was_wrapped_again_syncs_what_it_did_at_the_save(kernel, trains):
    wrap = "next(net.parameters()).requires_grad_({}); model = DDP(net)\n"
    kernel.run(DDP + wrap.format(trains) + "train(2)\n%ddp save one")
    expected = kernel.run(show := "train(4); print([p.tolist() for p in net.parameters()])").stdout
    kernel.run(wrap.format(not trains) + "train(6)")
    assert kernel.run(f"%ddp load one\n{show}").stdout.endswith(expected)


def test_an_optimizer_of_another_class_is_refused(kernel):
    kernel.run(DDP + "train(1)\n%ddp save one\nopt = torch.optim.RMSprop(model.parameters())")
    said = kernel.fail("%ddp load one", "SaveError").traceback
    assert "`opt` is now RMSprop, and the saved one was AdamW" in said and "Nothing was" in said


def test_a_batch_that_is_a_view_of_the_data_is_not_loaded_into_it(kernel):
    kernel.run(
        DDP
        + "data = torch.arange(9.)\nfor i in range(3): batch = data[i:i + 2]; train(i + 1)\n%ddp save"
    )
    kernel.run("for i in range(3, 6): batch = data[i:i + 2]; train(i + 1)\n%ddp load")
    kernel.run("assert batch.tolist() == [2, 3] and data.tolist() == list(range(9))")
    draw = "state['batch'] = None; state['batch'] = data[step:step + 2]"  # so it gets the same id
    kernel.run(
        f"state = {{}}\ndef draw(): {draw}\ntrain(4, draw)\n%ddp save\ntrain(7, draw)\n%ddp load"
    )
    kernel.run("assert state['batch'].tolist() == [3, 4] and data.tolist() == list(range(9))")


def test_only_the_last_few_automatic_saves_of_this_run_are_kept(kernel):
    kernel.run(f"{DDP}%ddp save mine\n%ddp save --every 2\ntrain(11)")
    assert names(kernel) == ["auto-11", "auto-10", "auto-8", "before-0", "mine"]
    build(kernel, "DDP", 2)
    kernel.run("%ddp save --every 1\ntrain(5)")
    assert {"auto-11", "auto-10", "auto-8", "auto-5", "auto-3"} <= set(names(kernel))


def test_saves_by_the_clock_are_of_one_whole_step(kernel, tmp_path):
    kernel.run(f"{DDP}%ddp save --every 0.3s")
    cell = kernel.submit("train(10**9)")
    kernel.until(lambda: len([*tmp_path.glob("saves/nb/auto-*")]) > 1)
    kernel.interrupt()
    assert not kernel.failed(cell, "KeyboardInterrupt").stderr
    stopped, earlier = (int(name.removeprefix("auto-")) for name in names(kernel)[:2])
    assert stopped == int(kernel.run("step").text)
    kernel.run(f"%ddp save --every off\n%ddp load auto-{(step := earlier)}")
    loaded = state_at(kernel, step + 2)
    build(kernel, "DDP", 2)
    assert state_at(kernel, step + 2) == loaded


def test_training_on_one_rank_is_saved_too(kernel):
    kernel.run(
        "net = nn.Linear(2, 2); opt = torch.optim.Adam(net.parameters())\n%ddp save --every 2"
    )
    cell = kernel.run(
        "%%rank 1\nfor step in range(5): net(torch.ones(2)).sum().backward(); opt.step()"
    )
    assert not cell.stderr and names(kernel)[:2] == ["auto-5", "auto-4"]
    kernel.run("%ddp load auto-4\nassert [s['step'] for s in opt.state.values()] == [4, 4] * rank")


def test_an_optimizer_in_no_variable_is_named(kernel):
    kernel.run(
        "net = nn.Linear(2, 2)\ndef train(): opt = torch.optim.Adam(net.parameters()); net(torch.ones(2)).sum().backward(); opt.step()\ntrain()"
    )
    assert "Not saved:\n  the optimizer: no variable holds it." in kernel.run("%ddp save").stdout


def test_a_torchrun_script_loads_the_tensors_at_another_size(kernel, tmp_path):
    build(kernel, "FSDP1", 2)
    expected = state_at(kernel, 3)[3:]
    kernel.run("%ddp save three")
    (tmp_path / "load.py").write_text(f"""
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
dist.init_process_group('gloo')
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3)))
opt = torch.optim.AdamW(model.parameters())
weights, moments = get_state_dict(model, opt)
dcp.load({{'model': weights, 'opt': moments}}, checkpoint_id={str(tmp_path / "saves/nb/three/tensors")!r})
set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=moments)
assert [x for p in model.parameters() for x in p.flatten().tolist()] == {expected}
assert all(s['step'] == 3 and s['exp_avg'].any() for s in opt.state.values()) and opt.param_groups[0]['lr'] > 0.009
print('loaded', 'ddpkernel' in sys.modules); dist.destroy_process_group()""")
    assert "loaded False" in torchrun(1, tmp_path / "load.py")


@pytest.mark.parametrize("name", ["before-0", "auto-2"])
def test_the_manuals_script_loads_parameters_that_have_no_optimizer_state(kernel, tmp_path, name):
    build = "model = nn.Linear(1, 1); model.unused = nn.Parameter(torch.ones(1)); opt = torch.optim.Adam(model.parameters())\n"
    steps = "[int(opt.state[p].get('step', 0)) for p in model.parameters()]"
    kernel.run(
        f"{build}%ddp save --every 2\nfor _ in range(2): model(torch.ones(1)).backward(); opt.step()"
    )
    [recipe] = re.findall(
        r"```python\n(path = .*?)```", (ROOT / "docs/saving.md").read_text(), re.S
    )
    kernel.run(
        "import torch.distributed.checkpoint as dcp\nfrom torch.distributed.checkpoint.state_dict import *\n"
        f"%ddp save --every off\n{build}{recipe.replace('ddp-saves/train/step-500', f'saves/nb/{name}')}"
        f"assert {steps} == [{name[-1]}, {name[-1]}, 0]"
    )


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    for found in re.finditer(b"/data(/0|.pkl)", bytes(data)):
        data[min(found.start() + 80, len(data) - 1)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("save.json", lambda path: path.write_text("{")),
        ("cells.json", Path.unlink),
        ("rank-1.pt", flip_a_weight),
        ("tensors/.metadata", lambda path: path.write_bytes(b"")),
        ("tensors/*.distcp", lambda path: os.truncate(path, 100)),
        ("pieces.json", Path.unlink),
        ("tensors/*.distcp", flip_a_weight),
    ],
)
def test_a_damaged_save_is_named_and_changes_nothing(kernel, tmp_path, file, damage):
    kernel.run(f"{DDP}train(2)\n%ddp save two")
    before = state_at(kernel, 4)
    damage(next((tmp_path / "saves/nb/two").glob(file)))
    for command in ("load", "resume"):
        assert "is damaged" in kernel.fail(f"%ddp {command} two", "SaveError").traceback
    assert state_at(kernel, 4) == before


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("if rank: net[2].bias = nn.Parameter(torch.ones(4))", "trains other parameters"),
        (
            "del opt, sched\nif rank: net[2].bias = nn.Parameter(torch.ones(4))",
            "`model.2.bias` is [4], and the save's is [3]",
        ),
        ("net.append(nn.Linear(3, 3));", "the save has no `3."),
        ("del model, opt", "nothing to load `model`, `opt` into"),
    ],
)
def test_a_model_of_another_shape_is_refused_and_nothing_changes(kernel, change, said):
    kernel.run(f"{DDP}train(2)\n%ddp save\ntrain(4); before = net[0].weight.clone()\n{change}")
    assert said in kernel.fail("%ddp load", "SaveError").traceback
    kernel.run("assert step == 4 and torch.equal(before, net[0].weight)")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("save ../up", "can't name a save"),
        ("save one two", "one NAME"),
        ("save --evry 5", "Did you mean --every"),
        ("save --every", "a number of steps such as 500"),
        ("save --every soon", "a time such as 10m"),
        ("load bset", "Did you mean best"),
        ("load ./nope", "There is no save at"),
        ("resume bset", "Did you mean best"),
        ("resume --dry", "Did you mean --dry-run"),
        ("resume -n 0", "from 1 up"),
    ],
)
def test_bad_input_is_refused(kernel, command, said):
    kernel.run("kept = 1\n%ddp save best")
    assert said in kernel.fail(f"%ddp {command}", "UsageError").traceback
    kernel.run("kept")


def test_a_name_may_be_used_again_and_may_be_as_people_type_it(kernel):
    kernel.run(f"{DDP}train(2)\n%ddp save 'época 1'\ntrain(3)\n%ddp save 'época 1'\ntrain(4)")
    assert kernel.run("%ddp load 'época 1'\nstep").text.endswith("\n3\n")


FULL = "import resource; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))"


def test_a_full_disk_spoils_no_earlier_save_and_stops_no_training(kernel, tmp_path):
    kernel.run(f"{DDP}train(2)\n%ddp save best\n%rank 1 {FULL.format(5000)}")
    assert "File too large" in kernel.fail("train(3)\n%ddp save best", "SaveError").traceback
    cell = kernel.run("%ddp save --every 2\ntrain(9)")
    assert cell.stderr.count("An automatic save failed") == 1
    kernel.run(f"assert step == 9; {FULL.format(-1)}\n%ddp load best\nassert step == 2")
    kernel.until(lambda: {path.name for path in tmp_path.glob("saves/nb/*")} == {"best", ".runs"})


@pytest.mark.parametrize(
    ("action", "ename"), [("os._exit(1)", "SaveError"), ("time.sleep(600)", "KeyboardInterrupt")]
)
def test_a_kill_or_a_stop_in_the_middle_leaves_the_earlier_save(kernel, tmp_path, action, ename):
    kernel.run(f"{DDP}train(2)\n%ddp save best\ntrain(3)")
    kernel.run(
        f"%%rank 1\nimport ddpkernel.rank.saves.storage as c; c._write_piece = lambda *_: (open('in', 'w'), {action})"
    )
    cell = kernel.submit("%ddp save best")
    kernel.until((tmp_path / "in").exists)
    if ename == "KeyboardInterrupt":
        kernel.interrupt()
    kernel.failed(cell, ename)
    assert re.search(r"\nbest +2 ", kernel.run("%ddp load --list").text)


def test_a_save_right_after_a_copy_has_every_rank(kernel):
    kernel.run("model = DDP(nn.Linear(1, 1))")
    for _ in range(3):
        assert "without" not in kernel.run("%ddp copy model --from 0 --to 1\n%ddp save").text


def test_only_its_owner_can_read_a_save_and_git_ignores_it(kernel, tmp_path):
    kernel.run(f"{DDP}train(2)\n%ddp save two")
    assert (tmp_path / "saves/nb/two").stat().st_mode & 0o777 == 0o700
    (tmp_path / "saves/nb/notes.txt").touch()
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    seen = subprocess.check_output(["git", "status", "--short", "-uall"], cwd=tmp_path, text=True)
    assert seen == "?? saves/nb/notes.txt\n"
    (tmp_path / "saves/nb/two/.gitignore").unlink()
    kernel.run("%ddp load two")


def test_an_older_save_is_never_loaded_in_place_of_a_damaged_one_unasked(kernel, tmp_path):
    kernel.run(f"{DDP}train(2)\n%ddp save two\ntrain(4)\n%ddp save four\ntrain(5)")
    (tmp_path / "saves/nb/four/save.json").write_text("{")
    said = kernel.fail("%ddp load", "SaveError").traceback
    assert "`four`, is damaged" in said and "`two`" in said
    kernel.run("assert step == 5\n%ddp load two\ntrain(3)\n%ddp save\n%ddp load\nassert step == 3")


def test_what_another_host_left_half_written_is_removed_after_a_day(kernel, tmp_path):
    old, recent = (tmp_path / f"saves/nb/.partial-elsewhere-1-{name}" for name in ("old", "recent"))
    for folder in (old, recent):
        (folder / "tensors").mkdir(parents=True)
        os.utime(folder, (0, 0))
    os.utime(old / "tensors", (0, 0))
    kernel.run("kept = 1\n%ddp save")
    assert (old.exists(), recent.exists()) == (False, True)
