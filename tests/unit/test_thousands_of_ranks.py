import pytest
import simulated

SIZE = 4096


@pytest.mark.parametrize(
    ("scene", "finding"),
    [
        (simulated.one_raises, "[ranks 0-6,8-4095] were waiting for rank 7 in all_reduce"),
        (simulated.half_leave, "ranks 0-2047 wait in all_reduce for ranks 2048-4095"),
        (simulated.mismatch, "but rank 7 called barrier()"),
        (simulated.ring, "rank 15 -> ... and 4080 more -> rank 0"),
        (simulated.stacks, "[rank 7]\n    load (lib.py:99)"),
        (simulated.comparing, "model differs on ranks 0-4095, in 1 of 20 values"),
        (simulated.profiling, "Rank 7 is the straggler"),
    ],
)
def test_a_report_stays_short_and_finds_the_odd_rank(scene, finding):
    text = scene(SIZE)
    assert finding in text and len(text) < 8000


def test_merging():
    text = simulated.merging(SIZE)
    assert text.count("epoch 9\n") == text.count("[ranks 0-4095] W: w") == 1
    assert "[rank 4095] loss 4095.8\nepoch 9\n" in text


def test_a_look_at_all_ranks_is_linear():
    assert simulated.bytes_of_a_look(SIZE) < 4.1 * simulated.bytes_of_a_look(SIZE // 4)


def test_making_a_group_takes_two_queries_a_rank():
    assert simulated.queries_of_a_repair(256) == 2 * 256
