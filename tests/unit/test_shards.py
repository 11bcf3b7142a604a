import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel.rank.state.shards import _boxes


@given(st.lists(st.integers(1, 4), max_size=4).map(tuple), st.data())
def test_a_run_of_a_flattened_tensor_is_cut_into_boxes_of_it(shape, data):
    whole = torch.arange(math.prod(shape))
    start = data.draw(st.integers(0, len(whole)))
    run = whole[start : data.draw(st.integers(start, len(whole)))]
    boxes = list(_boxes(shape, start, run))
    for offset, box in boxes:
        region = tuple(slice(at, at + size) for at, size in zip(offset, box.shape, strict=True))
        assert torch.equal(whole.view(shape)[region], box)
    assert [x for _, box in boxes for x in box.flatten().tolist()] == run.tolist()
    assert len(boxes) <= max(2 * len(shape) - 1, 1)
