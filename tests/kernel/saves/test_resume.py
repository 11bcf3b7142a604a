"""`%ddp resume`, judged against an undisturbed run."""

import json
import re

import pytest
import resumes
from harness import IMPORTS, PRELOADED, Kernel, until_exists
from resumes import BUILD, WRAPS, build, die_and_resume, resumed_at, state_at

DDP, FSDP2 = (BUILD.format(WRAPS[kind]) for kind in ("DDP", "FSDP2"))


MARKS = {"FSDP2": pytest.mark.core, "FSDP1, original parameters": pytest.mark.extended}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=MARKS.get(k, ())) for k in WRAPS])
def test_a_death_and_a_resize_leave_an_undisturbed_run(kernel, kind):
    after_the_resize = resumes.disturb(kernel, kind, 1)
    assert after_the_resize < 1e-4


def test_a_dead_replica_costs_no_step_and_needs_no_save(kernel):
    fixed = "\nrandn = torch.randn; torch.randn = lambda *size, device: randn(size, generator=torch.Generator().manual_seed(step), device='cpu').to(device)"
    build(kernel, "DDP", 3)
    kernel.run(fixed)
    undisturbed = state_at(kernel, 12)
    build(kernel, "DDP", 3)
    kernel.run(fixed + "\npair = dist.new_group([0, 1])")
    assert die_and_resume(kernel, 0, 7, 12) == 7
    assert state_at(kernel, 12) == undisturbed
    kernel.run("%%rank 0,1\ndist.barrier(pair)")


def test_a_hand_written_replica_survives_and_a_member_of_an_ensemble_does_not(kernel):
    code = (
        "torch.manual_seed({}); net = nn.Linear(2, 1); opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "for step in range(9):\n    if rank and step == 5: os._exit(1)\n"
        "    opt.zero_grad(); net(torch.ones(2)).sum().backward(); dist.all_reduce(net.weight.grad); opt.step()"
    )
    assert (
        "from the live state, and loses no step"
        in kernel.fail(code.format(0), "RankDied").traceback
    )
    kernel.run(f"%ddp restart\n{IMPORTS}")
    said = kernel.fail(code.format("rank"), "RankDied").traceback
    assert "There is no save" in said and "loses all 5 steps" in said and "--every" in said
    assert "Resumed at step 0, with no save" in kernel.run("%ddp resume").stdout
    kernel.run("net(torch.ones(2))")


def test_when_all_ranks_die_the_newest_save_is_offered(kernel):
    kernel.run(DDP + "train(4)\n%ddp save\ntrain(6)")
    said = kernel.fail("os._exit(1)", "RankDied").traceback
    assert "from the save `step-4`, and loses at least 2 steps" in said
    assert resumed_at(kernel.run("%ddp resume")) == 4


def test_set_up_is_the_new_sizes_and_what_training_changed_is_the_saves(kernel):
    kernel.run(
        DDP
        + "config = {'share': share, 'seen': 0}; sampler = torch.utils.data.DistributedSampler(range(12))\n"
        "class Meter: pass\nmeter = Meter(); meter.total, meter.share = 0, share; alias = losses"
    )
    kernel.run(
        "for epoch in range(3): sampler.set_epoch(epoch); train(step + 2); config['seen'] += 1; meter.total += 5"
    )
    kernel.run(
        "later = 24 // world_size\nbest = min(losses)\nscore = model.module(torch.ones(5)).sum().item()"
    )
    before = kernel.run("%%rank 0\nprint(best, score, losses)").stdout
    cell = kernel.run("%ddp resume -n 3\nprint(share, later, config, vars(meter), epoch, step)")
    assert cell.stdout.endswith(
        "on 3 ranks.\n4 8 {'share': 4, 'seen': 3} {'total': 15, 'share': 4} 2 6\n"
    )
    assert "Not brought back" not in cell.stdout
    kernel.run(
        "assert (sampler.epoch, sampler.num_replicas, sampler.rank) == (2, 3, rank) and alias is losses"
    )
    assert kernel.run("%%rank 0\nprint(best, score, losses)").stdout == before


def test_data_that_was_drawn_with_no_seed_is_drawn_the_same(kernel):
    draw = "import random, numpy; split = torch.randperm(99).tolist(), random.random(), numpy.random.rand()"
    kernel.run(f"{draw}\n{DDP}train(2); torch.seed();")
    kernel.run(draw.replace("split", "later"))
    before = kernel.run("print(split, later)").stdout
    assert kernel.run("%ddp resume\nprint(split, later)").stdout.endswith(before)


def test_one_cell_may_build_train_and_build_on_the_result(kernel):
    kernel.run(
        DDP
        + "train(3)\nimport copy; student = copy.deepcopy(net); student.append(nn.Linear(3, step))\n"
        "second = torch.optim.Adam(student.parameters())\n"
        "for _ in range(2): student(torch.ones(5)).sum().backward(); second.step()\n"
        "def digest(): return [p.tolist() for p in student.parameters()], [s['exp_avg'].tolist() for s in second.state.values()]"
    )
    before = kernel.run("print(digest())").stdout
    assert kernel.run("%ddp resume\nprint(digest())").stdout.endswith(before)


def test_a_resume_changes_no_file(kernel, tmp_path):
    kernel.run(
        DDP
        + """
import bz2, pathlib, shutil, tarfile, numpy, safetensors.torch
def checkpoint():
    if rank: return
    weights = net.state_dict(); torch.save(weights, 'w.pt'); safetensors.torch.save_file(weights, 'w.st')
    torch.save(weights, 'tmp.pt'); os.replace('tmp.pt', 'out/best.pt'); numpy.save('w.npy', losses)
    pathlib.Path('out/step').write_text(str(step)); torch.save(weights, f'out/{step}.pt')
    with tarfile.open('w.tar', 'w') as archive: archive.add('w.pt')
    with bz2.open('step.bz2', 'wt') as packed: packed.write(str(step))
    pathlib.Path('w.npy').replace('out/w.npy')
if rank == 0: shutil.rmtree('out', ignore_errors=True); os.mkdir('out'); log = open('log', 'w')
checkpoint()"""
    )
    kernel.run(
        "try: train(4, checkpoint)\nfinally: checkpoint()\n%rank 0 print('old', file=log, flush=True)"
    )
    kernel.run(  # torch 2.16 has no torch.jit.save
        "%rank 0 hasattr(torch.jit, 'save') and torch.jit.save(torch.jit.script(net), 'jit.pt')\n"
        "!echo once >> shell"
    )

    def files():
        found = (
            p
            for p in tmp_path.rglob("*")
            if p.is_file() and "saves" not in p.relative_to(tmp_path).parts
        )
        return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in found}

    (tmp_path / "out/4.pt").unlink()
    before, said = files(), kernel.run("%ddp resume").stdout
    assert files() == before and said == "Resumed at step 4, from `live-4`, on 2 ranks.\n"
    kernel.run("%rank 0 print('new', file=log, flush=True); open('w.pt', 'w').close()")
    assert (tmp_path / "log").read_text() == "old\nnew\n" and not (tmp_path / "w.pt").stat().st_size


def test_what_cannot_come_back_is_named_when_it_is_saved_and_from_then_on(kernel):
    kernel.run(
        DDP
        + "import gzip; batches = (i for i in range(99)); packed = gzip.open(f'{rank}.gz', 'wt')\n"
        "class Job: pass\njob = Job(); job.net, job.batches, job.seen = net, (i for i in range(9)), [1]"
    )
    cell = kernel.run("%ddp save --every 2\ntrain(5, lambda: print(next(batches), file=packed))")
    assert cell.stderr.count("batches: it is a generator.") == 1
    assert not kernel.run("train(7)").stderr
    assert re.search(r"auto-7 .* batches, packed\n", kernel.run("%ddp load --list").text)
    for command in ("%ddp save", "%ddp resume --dry-run", "%ddp resume"):
        said = kernel.run(command).stdout
        assert "  batches: it is a generator.\n  packed: it is an open file.\n" in said
        assert "  job: all but a generator, at `job.batches`, is saved." in said
    kernel.run("assert job.net is net and job.seen == [1] and not {'batches', 'packed'} & {*dir()}")
    kernel.run("assert gzip.open(f'{rank}.gz', 'rt').read().split() == list('01234')")
    assert "a save can't hold" in kernel.fail("next(job.batches)", "RuntimeError").traceback


def test_failed_statements_chosen_ranks_and_copies_come_back_as_they_went(kernel):
    kernel.fail("a = 1\nb = 1 / rank\nc = 3", "ZeroDivisionError")
    kernel.run("%%rank 1\nd = rank")
    kernel.run("%ddp copy d --from 1 --to all\n%rank 0 e = 5")
    kernel.fail("f = 6\nif rank: os._exit(1)", "RankDied")
    cell = kernel.run("%ddp resume\nprint(sorted(set('abcdef') & set(dir())))")
    assert cell.stdout.endswith("[rank 0] ['a', 'd', 'e', 'f']\n[rank 1] ['a', 'd', 'f']\n")
    kernel.run("%rank 1 g = 7")
    assert "What rank 1 had in these is dropped: `g`." in kernel.run("%ddp resume -n 1").stdout


def test_a_dry_run_shows_the_plan_and_changes_nothing(kernel, tmp_path):
    kernel.run(DDP)
    kernel.run("train(3)")
    kernel.run("print(losses[-1])")
    pids = kernel.run("os.getpid()").text
    plan = kernel.run("%ddp resume --dry-run -n 4").stdout
    assert plan.startswith("It would bring step 3 from the live state to 4 new rank(s).")
    assert "12 // world_size" in plan and "train(3)" not in plan and "print" not in plan
    assert kernel.run("os.getpid()").text == pids and not (tmp_path / "saves").exists()


def test_a_failed_replay_keeps_the_state_and_its_advice_works(kernel, tmp_path):
    (tmp_path / "data").touch()
    kernel.run(FSDP2.replace("nn.Tanh()", "open('data').close() or nn.Tanh()"))
    expected = state_at(kernel, 5)
    (tmp_path / "data").unlink()
    said = kernel.fail("%ddp resume", "SaveError").traceback
    assert "FileNotFoundError" in said and "The state is safe in" in said
    (tmp_path / "data").touch()
    assert "`%ddp resume live-5`" in said and resumed_at(kernel.run("%ddp resume")) == 5
    assert state_at(kernel, 5) == expected


def test_an_interrupted_resume_can_be_run_again(kernel, tmp_path):
    (tmp_path / "go").touch()
    kernel.run(f"def slowly():\n    open('here', 'a').close()\n    {until_exists(tmp_path / 'go')}")
    kernel.run(FSDP2.replace("nn.Tanh()", "slowly() or nn.Tanh()") + "train(5)")
    for name in ("go", "here"):
        (tmp_path / name).unlink()
    cell = kernel.submit("%ddp resume")
    kernel.until((tmp_path / "here").exists)
    kernel.interrupt()
    assert "it was interrupted" in kernel.failed(cell, "SaveError").traceback
    (tmp_path / "go").touch()
    assert resumed_at(kernel.run("%ddp resume")) == 5


def test_weights_that_differ_by_rank_stay_each_ranks_own_and_cannot_be_resized(kernel):
    kernel.run(
        "torch.manual_seed(rank); net = nn.Linear(2, 1 + rank); opt = torch.optim.Adam(net.parameters())\n"
        "for _ in range(2 + rank): net(torch.ones(2)).sum().backward(); opt.step()"
    )
    show = "print(net.weight.tolist(), opt.state[net.bias]['step'])"
    before = kernel.run(show).stdout
    assert "it needs -n 2" in kernel.fail("%ddp resume -n 3", "SaveError").traceback
    assert kernel.run(show).stdout == before
    assert kernel.run(f"%ddp resume\n{show}").stdout.endswith(before)


def test_a_new_kernel_resumes_its_own_notebook_at_the_saves_size(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.ipynb").write_text(json.dumps({"cells": [{"id": f"cell-{name}"}]}))
    with Kernel(
        3, cwd=tmp_path, JPY_SESSION_NAME=str(tmp_path / "one.ipynb"), PYTHONPATH=PRELOADED
    ) as first:
        first.run("def meet():\n    dist.barrier()")
        first.run(f"{IMPORTS}{DDP}%ddp save --every 4")
        expected = state_at(first, 10)
    with Kernel(cwd=tmp_path, JPY_SESSION_NAME="two.ipynb") as other:
        assert "There are no saves" in other.fail("%ddp resume", "UsageError").traceback
    environment = {"JPY_SESSION_NAME": "Untitled.ipynb", "DDPKERNEL_RANKS": None}
    with Kernel(cwd=tmp_path, PYTHONPATH=PRELOADED, **environment) as renamed:
        request = renamed.client.session.msg(
            "execute_request",
            {"code": "%ddp resume", "silent": False},
            metadata={"cellId": "cell-one"},
        )
        renamed.client.shell_channel.send(request)
        cell = renamed.finish(renamed.follow(request["msg_id"]))
        assert "Resumed at step 10, from `auto-10`, on 3 ranks." in cell.stdout, cell.traceback
        assert state_at(renamed, 10) == expected and state_at(renamed, 11)
        said = renamed.fail("1 / rank; meet()", "ZeroDivisionError").traceback
        assert "(cell 1, line 2: dist.barrier())" in said
        assert "before-10" in renamed.run("%ddp load --list").text
