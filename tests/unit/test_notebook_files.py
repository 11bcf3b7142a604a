import json

import pytest

from ddpkernel.protocol.errors import UsageError
from ddpkernel.runner.files import read_notebook

CELL = {"cell_type": "code", "source": "1", "id": "same"}


def read(tmp_path, encoding="utf-8", **changes):
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {},
        "cells": [CELL, CELL],
        **changes,
    }
    (tmp_path / "n.ipynb").write_bytes(json.dumps(notebook).encode(encoding))
    return read_notebook(tmp_path / "n.ipynb")


def test_what_a_generator_left_out_is_filled_in(tmp_path):
    notebook = read(tmp_path, "utf-16", metadata={"kernelspec": {"name": "python3"}})
    assert [(cell.id, cell.outputs) for cell in notebook.cells] == [("same", []), ("same-1", [])]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nbformat": 4.0}, "format version"),
        ({"nbformat": 9}, "version 9"),
        ({"cells": [{**CELL, "source": None}]}, "not a valid notebook"),
        ({"metadata": {"kernelspec": {"name": "ir", "language": "R"}}}, "in R, not in Python"),
    ],
)
def test_a_broken_one_is_refused_with_its_cause(tmp_path, changes, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, **changes)
