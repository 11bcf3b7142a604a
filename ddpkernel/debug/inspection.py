"""The debugger's questions about values, sent to the rank that they are about."""

import ast
import json
import re
from typing import Any

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.debug import ids
from ddpkernel.debug.peer import DapError, Json, Peer
from ddpkernel.debug.stepping import Stepping, thread_of
from ddpkernel.protocol.debug import Explore

_WHILE_STOPPED = (
    "scopes",
    "evaluate",
    "setVariable",
    "setExpression",
    "exceptionInfo",
    "copyToGlobals",
)
COMMANDS = (*_WHILE_STOPPED, "variables", "inspectVariables", "richInspectVariables", "modules")
_IPYTHONS = re.compile(r"In|Out|exit|quit|get_ipython|open|_+|_i+|_i?\d+|_[iod]h|__\w+__")


async def inspect(
    command: str, arguments: Json, cluster: Cluster, stepping: Stepping, in_view: int
) -> Json:
    slot, arguments = ids.inward(arguments)
    if command == "exceptionInfo":
        slot = arguments["threadId"] - thread_of(0)
    rank = in_view if slot is None else slot % ids.IDLE
    peer = next((peer for peer in stepping.stopped if peer.rank == rank), None)
    if peer and command not in ("inspectVariables", "modules") and (slot or 0) < ids.IDLE:
        if command == "scopes" and stepping.shown:
            stepping.chosen = peer  # the user has picked one of its frames
        body = ids.mark(await _ask_stopped(peer, command, arguments), rank)
    elif command in _WHILE_STOPPED:
        raise DapError(f"Rank {rank} is not stopped.")
    elif rank < len(cluster.members) and cluster.members[rank].reachable:
        found = await cluster.members[rank].ask(Explore(command, arguments), dict[str, Any])
        body = ids.mark(found, ids.IDLE + rank)
    else:
        body = {"variables": [], "modules": []}
    if "variables" in body:
        body["variables"] = [v for v in body["variables"] if not _IPYTHONS.fullmatch(v["name"])]
    return dict(body)


async def _ask_stopped(peer: Peer, command: str, arguments: Json) -> Json:
    assert peer.stop is not None
    if command == "exceptionInfo":
        return await peer.request(command, {"threadId": peer.stop.event["threadId"]})
    if command == "copyToGlobals":
        target = f"globals()[{arguments['dstVariableName']!r}]"
        copy = {"expression": target, "value": arguments["srcVariableName"]}
        return await peer.request("setExpression", {**copy, "frameId": arguments["srcFrameId"]})
    if command in ("evaluate", "richInspectVariables") and not arguments.get("frameId"):
        arguments["frameId"] = peer.stop.frames[0]["id"] if peer.stop.frames else None
    if command != "richInspectVariables":
        return await peer.request(command, arguments)
    if not arguments["variableName"].isidentifier():
        return {"data": {}, "metadata": {}}
    explorer = "__import__('sys').modules['ddpkernel.rank.debug.variables']"
    call = f"{explorer}.rich_json({arguments['variableName']})"
    request = {"expression": call, "frameId": arguments["frameId"], "context": "clipboard"}
    result = (await peer.request("evaluate", request))["result"]
    return dict(json.loads(result if result.startswith("{") else ast.literal_eval(result)))
