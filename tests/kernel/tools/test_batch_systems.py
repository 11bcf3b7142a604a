"""The commands that go to PBS and LSF. Scripts here answer as those systems' manuals say."""

import os
import sys

import pytest
from harness import Kernel, wait_for

SUBMIT = """#!/bin/sh
[ "$1" = --version ] && {{ echo '{version}'; exit; }}
for last; do :; done; {{ echo "$@"; cat {source}; }} > {log}
echo 'Welcome to cluster 7'; echo '{answer}'
"""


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
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "ddpkernel_config.py").write_text(
        "c.LSFLauncher.submit_command = ['bsub', '-q', 'gpu']"
    )
    places = {"HOME": tmp_path, "JUPYTER_CONFIG_DIR": tmp_path}
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath])
    with Kernel(PATH=path, **{name: str(place) for name, place in places.items()}) as kernel:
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
