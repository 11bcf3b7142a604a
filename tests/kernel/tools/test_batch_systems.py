"""The commands that go to PBS, LSF and a second Slurm cluster. Scripts answer as the manuals say."""

import os
import sys

import pytest
from harness import Kernel, wait_for

SUBMIT = """#!/bin/sh
[ "$1" = --version ] && {{ echo '{version}'; exit; }}
for last; do :; done; {{ echo "$@"; cat {source}; }} > {log}
echo 'Welcome to cluster 7'; echo '{answer}'
"""


def with_commands(folder, scripts, config):
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "ddpkernel_config.py").write_text(config)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.defpath])
    return Kernel(PATH=path, HOME=str(folder), JUPYTER_CONFIG_DIR=str(folder))


@pytest.mark.parametrize(
    ("launcher", "nodes", "version", "answer", "directive", "deleted"),
    [
        ("pbs", 2, "pbs_version = 23.06.06", "1098[].server", "\n#PBS -J 1-2\n", "1098[].server"),
        (
            "pbs",
            1,
            "pbs_version = 23.06.06",
            "1098.server",
            "#!/bin/sh\n\n#PBS -j oe\n",
            "1098.server",
        ),
        ("pbs", 2, "Version: 6.1.3", "1098[].server", "\n#PBS -t 1-2\n", "1098[].server"),
        ("lsf", 2, "", "Job <42> is submitted to queue <normal>.", "\n#BSUB -env all\n", "42"),
    ],
)
def test_submitting_and_cancelling(tmp_path, launcher, nodes, version, answer, directive, deleted):
    submit, delete, source = (
        ("qsub", "qdel", '"$last"') if launcher == "pbs" else ("bsub", "bkill", "-")
    )
    scripts = {
        submit: SUBMIT.format(version=version, source=source, log=tmp_path / "job", answer=answer),
        delete: f'#!/bin/sh\necho "$@" > {tmp_path / "deleted"}',
    }
    config = "c.LSFLauncher.submit_command = ['bsub', '-q', 'gpu']"
    with with_commands(tmp_path, scripts, config) as kernel:
        cell = kernel.submit(
            f"%ddp start --launcher {launcher} --nodes {nodes} --address 127.0.0.1"
        )
        kernel.until(lambda: f"job {deleted}." in cell.text or cell.idle)
        kernel.interrupt()
        kernel.failed(cell, "KeyboardInterrupt")
        wait_for(
            lambda: (
                (tmp_path / "deleted").exists()
                and (tmp_path / "deleted").read_text() == f"{deleted}\n"
            )
        )
    job = (tmp_path / "job").read_text()
    assert directive in job and "ddpkernel.host.remote" in job
    assert launcher == "pbs" or (
        job.startswith("-q gpu\n") and job.count("#BSUB -J") == 1 and "[1-2]" in job
    )


def test_slurm_with_cpus_per_gpu_on_another_cluster(tmp_path):
    answer = "Submitted batch job 7 on cluster far"
    scripts = {
        "sbatch": SUBMIT.format(version="", source='"$last"', log=tmp_path / "job", answer=answer),
        "squeue": '#!/bin/sh\n[ "$SLURM_CLUSTERS" = far ] && echo "CLUSTER: far\nPENDING|Priority|1|p|1:00"',
        "scancel": f'#!/bin/sh\necho "$SLURM_CLUSTERS $@" > {tmp_path / "deleted"}',
    }
    config = (
        "c.SlurmLauncher.submit_command = ['sbatch', '--clusters=near,far', '--cpus-per-gpu=4']"
    )
    with with_commands(tmp_path, scripts, config) as kernel:
        cell = kernel.submit("%ddp start --launcher slurm --address 127.0.0.1")
        kernel.until(lambda: "Slurm job 7 is PENDING" in cell.text or cell.idle)
        kernel.interrupt()
        kernel.failed(cell, "KeyboardInterrupt")
        wait_for(lambda: any(file.read_text() == "far 7\n" for file in tmp_path.glob("deleted")))
    assert "--cpus-per-task" not in (tmp_path / "job").read_text()
