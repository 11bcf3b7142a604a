"""Gives each cell a file, named as JupyterLab expects: by a hash of its text as typed."""

import os
from pathlib import Path
from typing import Any

from ipykernel.compiler import get_tmp_hash_seed, murmur2_x86

from ddpkernel.cluster.services import Workspace


class CellFiles:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # JupyterLab names a file by its cell only if its path has `ipykernel_` in it.
        self.prefix = os.path.join(workspace.path, "ipykernel_cells", "")

    def path(self, code: str) -> str:
        safe = code.encode(errors="replace").decode()
        return f"{self.prefix}{murmur2_x86(safe, get_tmp_hash_seed())}.py"

    def write(self, code: str) -> str:
        path = Path(self.path(code))
        self._workspace.restore()
        path.parent.mkdir(exist_ok=True)
        path.write_text(code, encoding="utf-8", errors="replace")
        return str(path)

    def naming(self) -> dict[str, Any]:
        return {
            "hashMethod": "Murmur2",
            "hashSeed": get_tmp_hash_seed(),
            "tmpFilePrefix": self.prefix,
            "tmpFileSuffix": ".py",
        }
