import contextlib
import re

import pytest
import resumes
from harness import IMPORTS, wait_for

START = "%ddp start --launcher slurm --nodes 2 -n 2 --host-timeout 4"


@pytest.fixture(scope="module")
def expiring(slurm):
    """Slurm's shortest limit is a minute, which runs down while the other tests run."""
    with slurm.kernel(OMP_NUM_THREADS="1") as kernel:
        kernel.run("%ddp start --launcher slurm -n 1 --partition short --time 1\nimport time")
        cell = kernel.submit("time.sleep(600)")
        slurm.shell("front", "scontrol update job $(squeue -h -p short -o %i) EndTime=now+10")
        yield kernel, cell


@pytest.fixture
def kernel(slurm, expiring):
    with slurm.kernel(OMP_NUM_THREADS="1") as kernel:
        yield kernel
    wait_for(lambda: not slurm.jobs())


def test_a_job_that_never_runs(kernel, slurm):
    cell = kernel.fail(f"{START} --partition 'no; touch x'", "RankDied")
    assert "sbatch: error: invalid partition specified: no; touch x" in cell.traceback
    assert "is not available" in kernel.fail(f"{START} --gpus-per-node 8", "RankDied").traceback

    cell = kernel.fail(f"{START} --python /no/python", "RankDied")
    assert re.search("host [ab].* failed:.*/no/python: No such file", cell.traceback, re.DOTALL)

    cell = kernel.submit(f"{START} --partition closed --account physics --time 0:30:00")
    kernel.until(lambda: re.search(r"Slurm job \d+ is PENDING \(PartitionDown\)", cell.text))
    assert slurm.shell("front", "squeue -h -p closed -o '%a %l %D'") == "physics 30:00 2"
    kernel.interrupt()
    kernel.failed(cell, "KeyboardInterrupt")
    wait_for(lambda: not slurm.jobs())

    kernel.run(START)
    assert len(slurm.jobs()) == 1
    kernel.processes()[0].kill()  # and the fixture sees the job go


def test_a_node_is_cut_off_and_comes_back_then_the_job_is_cancelled(kernel, slurm):
    kernel.run(f"{START}\n{IMPORTS}\nkept = rank")
    cell = kernel.submit("print('go')\nwhile True: dist.barrier()")
    kernel.until(lambda: "go" in cell.text)
    slurm.link("b", "down")
    try:
        assert "rank 1 was lost with host b" in kernel.failed(cell, "RankDied").traceback
    finally:
        slurm.link("b", "up")
    kernel.run(IMPORTS + "\nassert ('kept' in dir()) == (rank == 0)")
    kernel.check_group()

    job = slurm.jobs()
    kernel.fail("if rank: os.kill(os.getppid(), 9)\ntime.sleep(600)", "RankDied")
    kernel.run("%ddp restart\n" + IMPORTS)
    assert slurm.jobs() == job

    # A short timeout also shortens the wait for Slurm to say how the job ended.
    kernel.run("%ddp restart --host-timeout 30\n" + IMPORTS)
    wait_for(lambda: len(slurm.jobs()) == 1)
    cell = kernel.submit("print('go'); time.sleep(600)")
    kernel.until(lambda: "go" in cell.text)
    slurm.shell("front", f"scancel {slurm.jobs()[0]}")
    assert re.search(r"JOB \d+ ON a CANCELLED", kernel.failed(cell, "RankDied").reply["evalue"])
    assert cell.traceback.endswith("All variables are lost.")


def test_a_new_job_never_waits_for_the_old_and_a_killed_kernel_releases_it(slurm, tmp_path):
    sbatch = ["sh", "-c", 'echo "Welcome to cluster 7"; exec sbatch "$@"', "sbatch"]
    (tmp_path / "ddpkernel_config.py").write_text(f"c.SlurmLauncher.submit_command = {sbatch}")
    with slurm.kernel(OMP_NUM_THREADS="1", JUPYTER_CONFIG_DIR=str(tmp_path)) as kernel:
        kernel.run("%ddp start --launcher slurm\nkept = 1")
        assert len(slurm.jobs()) == 1
        cell = kernel.submit("%ddp restart --partition closed\nkept = 2")
        kernel.until(lambda: "PENDING" in cell.text)
        states = lambda: slurm.shell("front", "squeue -h -p closed,main -o %T")  # noqa: E731
        wait_for(lambda: states() == "PENDING")
        kernel.processes()[0].kill()
    wait_for(lambda: not slurm.jobs())
    wait_for(lambda: len(list(slurm.home.glob(".cache/ddpkernel/*"))) <= 1)  # the expiring one's


def test_an_existing_allocation_is_used_and_left_running(slurm):
    job = re.search(r"\d+", slurm.shell("front", "salloc --no-shell -N 2 2>&1"))[0]
    of_a_step = {"SLURM_JOB_ID": job, "SLURM_NTASKS": "1", "SLURM_NNODES": "1"}
    with slurm.kernel(OMP_NUM_THREADS="1", **of_a_step) as kernel:
        cell = kernel.run(
            "%ddp start --launcher slurm -n 3 --time 5\n"
            "import os; print(os.uname().nodename, os.environ['SLURM_JOB_ID'])"
        )
        assert cell.stdout == f"[ranks 0-1] a {job}\n[rank 2] b {job}\n"
        assert "Using the allocation that the kernel is in, so not --time=5" in cell.stderr
    wait_for(lambda: not slurm.shell("front", f"squeue -h -s -j {job}"))
    assert slurm.jobs() == [job]
    slurm.shell("front", f"scancel {job}")


SEEN = "import os; print(os.uname().nodename, os.environ.get('CUDA_VISIBLE_DEVICES'), os.environ['SLURM_JOB_ID'])"


@contextlib.contextmanager
def allocation(slurm, options):
    job = re.search(r"\d+", slurm.shell("front", f"salloc --no-shell {options} 2>&1"))[0]
    try:
        yield job
    finally:
        slurm.shell("front", f"scancel {job}")
        wait_for(lambda: not slurm.jobs())


def gpus_seen(kernel, start=""):
    shown = kernel.run(f"%ddp restart --launcher slurm -n 2 {start}\n{SEEN}").stdout
    return sorted(gpus.count(",") + 1 for gpus in re.findall(r"[ab] ([\d,]+) ", shown))


@pytest.mark.parametrize(
    ("options", "counts"),
    [("-n 8 --gpus-per-task=1", [4, 4]), ("--exclusive", [4, 4]), ("--gpus=7", [3, 4])],
)
def test_an_agent_gets_all_the_gpus_that_the_job_holds(slurm, options, counts):
    with (
        allocation(slurm, f"-N 2 {options}") as job,
        slurm.kernel(OMP_NUM_THREADS="1", SLURM_JOB_ID=job) as kernel,
    ):
        assert gpus_seen(kernel) == counts


def test_so_it_does_in_a_job_of_our_own_whatever_squeue_is_set_to_show(slurm):
    with slurm.kernel(
        OMP_NUM_THREADS="1", SBATCH_GPUS="7", SQUEUE_PARTITION="short", SCANCEL_PARTITION="short"
    ) as kernel:
        assert gpus_seen(kernel, "--nodes 2") == [3, 4]
    wait_for(lambda: not slurm.jobs())


def test_a_kernel_in_a_small_job_submits_a_larger_one(slurm):
    with allocation(slurm, "-N 1 --gpus=1") as job:
        outer = {"SLURM_JOB_ID": job, "SLURM_MEM_PER_NODE": "999999", "CUDA_VISIBLE_DEVICES": "3"}
        with slurm.kernel(OMP_NUM_THREADS="1", **outer) as kernel:
            for asked in ("--nodes 2", "--nodes 1 --gpus-per-node 2"):
                shown = kernel.run(
                    f"%ddp restart --launcher slurm -n 2 {asked}\n{SEEN}"
                ).stdout.split()
                assert shown[-1] != job and shown[-2] != "3"


def test_an_expired_job(expiring):
    kernel, cell = expiring
    kernel.finish(cell, 120)
    assert "DUE TO TIME LIMIT" in kernel.failed(cell, "RankDied").reply["evalue"]


def test_a_run_is_resumed_in_a_new_job_and_hosts_must_share_its_saves(kernel, slurm):
    kernel.run(f"{START}\n{IMPORTS}{resumes.BUILD.format(resumes.WRAPS['DDP'])}train(3)")
    for command in ("save", "resume"):  # the notebook's directory is each host's own
        assert "host(s) a, b can't see" in kernel.fail(f"%ddp {command}", "SaveError").traceback
    kernel.run(f"%ddp start --save-dir {slurm.home}/saves\n%ddp save")
    expected = resumes.state_at(kernel, 5)
    cell = kernel.submit("print('go'); time.sleep(600)")
    kernel.until(lambda: "go" in cell.text)
    slurm.shell("front", f"scancel {slurm.jobs()[0]}")
    said = kernel.failed(cell, "RankDied").traceback
    assert "from the save `step-3`, and loses at least 2 steps" in said
    assert resumes.resumed_at(kernel.run("%ddp resume")) == 3
    assert resumes.state_at(kernel, 5) == expected


def test_training_is_saved_before_the_time_limit_and_a_retry_gets_a_new_job(kernel, slurm):
    saves = slurm.home / "limited"
    kernel.run(f"{START} --time 10 --retries 1 --save-dir {saves}\n{IMPORTS}")
    kernel.run("model = DDP(nn.Linear(2, 2)); opt = torch.optim.SGD(model.parameters()); jobs = []")
    cell = kernel.submit("""
while len(set(jobs)) < 2:
    opt.zero_grad(); model(torch.ones(2)).sum().backward(); opt.step()
    jobs.append(os.environ['SLURM_JOB_ID']); time.sleep(0.05)""")
    slurm.shell("front", f"scontrol update job {slurm.jobs()[0]} EndTime=now+100")
    wait_for(lambda: list(saves.glob("*/auto-*/save.json")), 60)
    slurm.shell("front", f"scancel {slurm.jobs()[0]}")
    assert not kernel.finish(cell, 120).ename, cell.traceback
    assert "Trying again (1 of 1)" in cell.stdout and "Going on from step" in cell.stdout


def test_training_is_saved_when_slurm_signals_its_tasks(kernel, slurm):
    """This Slurm has no cgroups, and would signal the ranks too. So each signals its own agent."""
    kernel.run(f"{START} --retries 1 --save-dir {slurm.home / 'preempted'}\n{IMPORTS}")
    kernel.run("model = DDP(nn.Linear(2, 2)); opt = torch.optim.SGD(model.parameters()); jobs = []")
    cell = kernel.submit("""
while len(set(jobs)) < 2:
    opt.zero_grad(); model(torch.ones(2)).sum().backward(); opt.step()
    jobs.append(os.environ['SLURM_JOB_ID']); time.sleep(0.05)
    if len(jobs) == 5: os.kill(os.getppid(), signal.SIGTERM)""")
    assert not kernel.finish(cell, 120).ename, cell.traceback
    assert int(re.search(r"Going on from step (\d+)", cell.stdout)[1]) >= 5
