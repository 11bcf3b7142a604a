"""ipyparallel's PBS and LSF launchers, corrected where they differ from those systems' manuals."""

import os
import subprocess
from typing import Any

from ipyparallel.cluster.launcher import LSFEngineSetLauncher, PBSEngineSetLauncher
from traitlets import CRegExp, Integer, Unicode


class Pbs(PBSEngineSetLauncher):  # type: ignore[misc]
    # An array is 1098[], and `qdel 1098` would miss it.
    job_id_regexp = CRegExp(r"(?m)^[0-9]+(?:\[\])?(?:\.\S+)?$", config=True)

    def start(self, n: int = 1) -> Any:
        """PBS Pro and OpenPBS have -J, for two or more rerunnable jobs. Torque has -t."""
        version = subprocess.run(["qsub", "--version"], capture_output=True, text=True)
        if "pbs_version" in version.stdout + version.stderr:
            self.job_array_template = "#PBS -J 1-{n}\n#PBS -r y" if n > 1 else ""
        return super().start(n)


class Lsf(LSFEngineSetLauncher):  # type: ignore[misc]
    # Directives count only at the start of a line, and a second -J would replace the array's.
    default_template = Unicode("#!/bin/sh\n#BSUB -env all\n{program_and_args}\n")
    job_id_regexp = CRegExp(r"Job <([0-9]+)>", config=True)
    job_id_regexp_group = Integer(1, config=True)

    def start(self, n: int = 1) -> Any:
        """bsub reads directives only from its input. ipyparallel drops its other arguments."""
        self.write_batch_script(n)
        with open(self.batch_file) as script:
            output = subprocess.check_output(
                self.submit_command, stdin=script, text=True, env=os.environ | self.get_env()
            )
        job = self.parse_job_id(output)
        self.notify_start(job)
        return job


CORRECTED = {"pbs": Pbs, "lsf": Lsf}
