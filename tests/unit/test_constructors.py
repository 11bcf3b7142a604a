"""What a save's pickles call, where no kernel can show it."""

import pytest

from ddpkernel.rank.state import constructors

SOURCE = "def outer(x):\n    return lambda: x + 1\n"


def test_code_from_another_python_is_compiled_again_from_its_cell(tmp_path):
    (cell := tmp_path / "cell.py").write_text(SOURCE)
    [outer] = (c for c in compile(SOURCE, str(cell), "exec").co_consts if hasattr(c, "co_code"))
    address = constructors.address_of(outer)
    assert constructors.code(b"other bytecode", b"other", address) == outer
    with pytest.raises(ValueError, match="another version of Python"):
        constructors.code(b"other bytecode", b"other", ("<generated>", *address[1:]))
