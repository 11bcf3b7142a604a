"""Answers the debugger's questions about a rank that is not stopped."""

import json
import sys
from pathlib import Path
from typing import Any

from ipykernel import debugger
from ipykernel.jsonutil import encode_images, json_clean
from IPython import get_ipython

from ddpkernel.protocol.debug import Explore


def rich_json(value: Any) -> str:
    data, metadata = get_ipython().display_formatter.format(value)
    return json.dumps({"data": json_clean(encode_images(data)), "metadata": json_clean(metadata)})


class Explorer:
    def __init__(self) -> None:
        self._variables: Any = None
        # Its references are addresses, too large for a client to hold once the rank is in them.
        self._references: list[int] = [0]

    def answer(self, request: Explore) -> dict[str, Any]:
        if request.command == "source":
            return {"content": Path(request.arguments["path"]).read_text("utf-8", "replace")}
        if request.command == "modules":
            files = {
                name: vars(module).get("__file__")
                for name, module in list(sys.modules.items())
                if hasattr(module, "__dict__")
            }
            sources = [(n, file) for n, file in files.items() if str(file).endswith(".py")]
            modules = [{"id": i, "name": n, "path": file} for i, (n, file) in enumerate(sources)]
            return {"modules": modules, "totalModules": len(modules)}
        if request.command == "richInspectVariables":
            namespace, name = get_ipython().user_ns, request.arguments["variableName"]
            return (
                dict(json.loads(rich_json(namespace[name])))
                if name in namespace
                else {"data": {}, "metadata": {}}
            )
        if request.command == "inspectVariables":
            if self._variables:
                self._variables.untrack_all()
            self._variables, self._references = debugger.VariableExplorer(), [0]
            self._variables.track()
        reference = self._references[request.arguments.get("variablesReference", 0)]
        variables = self._variables.get_children_variables(reference)
        for variable in variables:
            if address := variable.get("variablesReference"):
                variable["variablesReference"] = len(self._references)
                self._references.append(address)
        return {"variables": variables}
