"""From the front end's request to what each rank is sent for one part of the cell."""

from dataclasses import dataclass, field
from typing import Any

from ddpkernel.front.context import Context
from ddpkernel.front.session.debugging import Stops
from ddpkernel.front.syntax import Cell, Code, normalise
from ddpkernel.protocol.continuing import GoOn
from ddpkernel.protocol.events import Relay
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.ranksets import Ranks


@dataclass
class Request:
    code: str
    count: int
    silent: bool = False
    store_history: bool = True
    allow_stdin: bool = False
    parent: dict[str, Any] = field(default_factory=dict)
    user_expressions: dict[str, str] = field(default_factory=dict)
    cell_id: str = ""
    is_from_a_page: bool = False
    hidden: bool = False  # the front end's own, whose output it reads
    go_on: GoOn | None = None

    @property
    def is_no_cell(self) -> bool:
        """Whether it is no cell of the user's."""
        return self.silent or self.hidden


def requests_for(
    context: Context,
    request: Request,
    cell: Cell,
    code: Code,
    selected: Ranks,
    token: str,
    cell_id: str,
    stops: Stops,
) -> dict[int, Execute]:
    session, cluster, typed = context.session, context.session.cluster, normalise(request.code)
    file = context.debugging.router.files.path(request.code)
    context.sources.add(file, request.count, typed)
    parts = [step for step in cell.steps if isinstance(step, Code)]
    shared = [part for part in parts if not part.once_per_host] or parts
    last_code = code == shared[-1]
    size, groups_named = len(cluster.members), cluster.groups_named
    check, every = session.settings().check, session.settings().save_every
    return {
        rank: Execute(
            token=token,
            cell_id=cell_id,
            typed=typed,
            source=cell.source(rank, size),
            lines=(code.start, code.stop),
            parent=request.parent,
            exit_code=session.exit_codes.get(cluster.members[rank].host),
            first=code == parts[0],
            more=code.start < shared[-1].start,
            chosen=cell.spec is not None or code.once_per_host,
            ranks=() if len(selected) == size else selected,
            for_the_host=code.once_per_host,
            chosen_lines=tuple(line.start + 1 for line in cell.rank_lines),
            file=file,
            count=request.count,
            groups_named=groups_named,
            silent=request.silent,
            store_history=request.store_history and last_code,
            go_on=request.go_on,
            hidden=request.hidden,
            answers=rank == selected[0],
            show_result=code == cell.steps[-1],
            check=check,
            watch=session.settings().watch and not request.is_no_cell,
            reports_progress=not request.is_no_cell,
            save_every=every.steps if every and not request.is_no_cell else None,
            save_first=bool(every and not (every.is_default or request.is_no_cell)),
            allow_stdin=request.allow_stdin,
            traced=rank in stops.traced,
            stops=rank in stops.prompting,
            user_expressions=request.user_expressions if last_code else {},
        )
        for rank in selected
    }


def request_for_comm(
    context: Context, relay: Relay, ranks: Ranks, token: str, cell_id: str
) -> Execute:
    """A widget's message, as a cell with no code."""
    return Execute(
        token=token,
        cell_id=cell_id,
        typed="",
        source="",
        lines=(0, 1),
        file="",
        count=context.count,
        groups_named=context.session.cluster.groups_named,
        check=context.session.settings().check,
        parent=relay.parent,
        comm=relay,
        ranks=() if len(ranks) == len(context.session.cluster.members) else ranks,
    )
