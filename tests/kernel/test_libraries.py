"""The notebooks assert for themselves that ranks cooperate."""

import pytest
from notebook_runs import NOTEBOOKS, errors, execute


@pytest.mark.parametrize("name", ["fsdp", "tensor_parallel", "accelerate", "trainer", "lightning"])
def test_training_goes_on_after_a_rank_fails(name, tmp_path):
    outputs = execute(NOTEBOOKS / "libraries" / f"{name}.ipynb", tmp_path, HF_HUB_OFFLINE="1")
    assert errors(outputs) == ["ValueError"]
    assert outputs[-1].text == f"done on {4 if name == 'tensor_parallel' else 2} ranks\n"
