import pytest
from sites import Site, lacking


def skip_without(*programs):
    if reason := lacking(*programs):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def site():
    skip_without()
    with Site() as site:
        yield site


@pytest.fixture(scope="session")
def ssh(site):
    skip_without("ssh", "sshd")
    site.start_ssh()
    return site


@pytest.fixture(scope="session")
def slurm(site):
    skip_without("munged", "slurmctld", "slurmd", "sbatch")
    site.start_slurm()
    return site
