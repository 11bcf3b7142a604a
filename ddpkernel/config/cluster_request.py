"""Turns settings into the hosts and ranks that they ask for."""

import codecs
import os
from typing import NamedTuple

from ddpkernel.config.settings import FIELDS, Settings
from ddpkernel.config.sources import Layer
from ddpkernel.protocol.environment import Changes, chosen_from
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.hostlists import Slots, parse_hostfile, share
from ddpkernel.protocol.launches import Target

_JOB_OPTIONS = ("gpus_per_node", "partition", "time", "account")
_MOST_HOSTFILE_BYTES = 1 << 20


class ClusterRequest(NamedTuple):
    target: Target
    slots: tuple[int | None, ...]  # of each named host
    ranks: int | None  # None until the hosts have told their GPUs
    backend: str
    start_method: str
    changes: Changes  # to the ranks' environment


def launcher_of(settings: Settings) -> str:
    if settings.launcher != "auto":
        return settings.launcher
    return "ssh" if settings.hosts or settings.hostfile else "local"


def check_options(given: Layer, settings: Settings) -> None:
    """Refuses an option that would do nothing. In a config file, it may be for another day."""
    launcher = launcher_of(settings)
    for name, (_, origin) in given.items():
        if origin and (only := FIELDS[name]["only"]) and launcher not in only:
            raise UsageError(
                f"{origin} is for --launcher {' or '.join(only)}, and the launcher is {launcher}."
            )


def cluster_request_of(settings: Settings) -> ClusterRequest:
    launcher, ranks = launcher_of(settings), settings.ranks
    if launcher == "local":
        chosen = chosen_from(os.environ, settings.env).items()
        changes: Changes = {name: value for name, value in chosen if os.environ.get(name) != value}
        return ClusterRequest(Target(), (), ranks, settings.backend, settings.start_method, changes)
    hosts = _hosts(settings) if launcher == "ssh" else ()
    slots = tuple(count for _, count in hosts)
    if hosts and None not in (counts := share(slots, ranks)):
        ranks = sum(count or 0 for count in counts)
    options = (
        f"--{name.replace('_', '-')}={value}"
        for name in _JOB_OPTIONS
        if launcher == "slurm" and (value := getattr(settings, name))
    )
    target = Target(
        launcher=launcher,
        hosts=tuple(host for host, _ in hosts),
        nodes=None if hosts else settings.nodes,
        job_options=tuple(options),
        python=settings.python,
        variables=settings.env,
        address=settings.address,
        timeout=settings.host_timeout,
    )
    return ClusterRequest(target, slots, ranks, settings.backend, settings.start_method, {})


def _hosts(settings: Settings) -> tuple[Slots, ...]:
    if settings.hosts:
        return settings.hosts
    if not settings.hostfile:
        raise UsageError("--launcher ssh needs --hosts, as in a:4,b:4, or a --hostfile.")
    path = os.path.abspath(os.path.expanduser(settings.hostfile))
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_HOSTFILE_BYTES + 1)
        if len(data) > _MOST_HOSTFILE_BYTES:
            raise ValueError("at most 1 MB")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return parse_hostfile(data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))
    except OSError as error:
        raise UsageError(f"The hostfile {path} can't be read: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"The hostfile {path} must have {error}.") from None
