"""One login for each host, which lasts as long as its agent."""

import shlex
from typing import Any

from ipyparallel.cluster.launcher import LocalProcessLauncher, SSHEngineLauncher

from ddpkernel.launch.common import (
    LaunchContext,
    has_ended,
    last_words,
    log_lines,
    refusals,
    stop_processes,
)
from ddpkernel.protocol.launches import Progress

# Nobody could answer a prompt, and the other two would get in the way of our command.
_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "RemoteCommand=none")
_FROM_FILE = ("/bin/sh", "-c", 'exec "$@" < "$0"')


class Ssh:
    """SSHEngineLauncher's own start logs in seven times, and drops what ssh says on failing."""

    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._logins: dict[str, Any] = {}

    def start(self) -> None:
        self.start_again(list(self._context.target.hosts))

    def start_again(self, hosts: list[str]) -> None:
        context = self._context
        stop_processes([self._logins.pop(host) for host in hosts if host in self._logins], 0)
        for host in hosts:
            ssh = SSHEngineLauncher(config=context.config, hostname=host)
            python, *words = context.agent_command("-")
            home = "~/" if python.startswith("~/") else ""  # each host's own
            remote = f"exec {home}{shlex.join([python.removeprefix(home), *words])}"
            command = [*ssh.args, *ssh.ssh_args, *_OPTIONS, "--", ssh.location, remote]
            # The key goes down ssh's input, so it is in no argument and no remote file.
            arguments = [*_FROM_FILE, context.bootstrap_file(host), *command]
            traits = {**context.traits(), "work_dir": "."}
            self._logins[host] = LocalProcessLauncher(cmd_and_args=arguments, **traits)
            with refusals():
                self._logins[host].start()

    def poll(self) -> Progress:
        ended = {
            host: last_words(log_lines(login)) or "Its agent ended."
            for host, login in self._logins.items()
            if has_ended(login)
        }
        return Progress(len(self._logins), ended=ended)

    def stop(self) -> None:
        stop_processes(self._logins.values())
