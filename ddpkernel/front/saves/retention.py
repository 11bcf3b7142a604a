"""Removes the automatic saves that are no longer worth their room. The user's own always stay."""

from collections.abc import Iterator

from ddpkernel.front.saves.directory import Save, remove

_KEPT = {"periodic": 3, "default": 3, "first": 2, "live": 2, "replaced": 2}  # of one run's, by kind
_UNASKED = ("default", "live", "replaced")
MOST_UNASKED_BYTES = 20e9  # of one notebook's, over all its runs


def prune(saves: list[Save], run: str) -> None:
    """`saves` are one notebook's, the newest first."""
    outdated = list(_outdated(saves, run))
    for save in (*outdated, *_over_the_cap([save for save in saves if save not in outdated])):
        remove(save.path)


def _outdated(saves: list[Save], run: str) -> Iterator[Save]:
    # Only this run's: a new kernel's first steps must not push out yesterday's last ones.
    for kind, kept in _KEPT.items():
        own = [save for save in saves if (save.manifest.run, save.manifest.kind) == (run, kind)]
        last = {save.manifest.experiment: save for save in reversed(own)}
        ends = last.values() if kind in ("periodic", "default") else ()
        yield from (save for save in own[kept:] if save not in ends)


def _over_the_cap(saves: list[Save]) -> Iterator[Save]:
    """The newest stays whatever its size. A file that saves share counts once."""
    files: dict[object, int] = {}
    unasked = (save for save in saves if save.manifest.kind in _UNASKED)
    for at, save in enumerate(sorted(unasked, key=lambda save: save.manifest.kind == "replaced")):
        with_it = files | {(n, size, crc): size for n, (size, crc) in save.manifest.files.items()}
        if at and sum(with_it.values()) > MOST_UNASKED_BYTES:
            yield save
        else:
            files = with_it
