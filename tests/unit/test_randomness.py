"""A note's quick look at the default generators, which reads their memory."""

import random

import numpy
import pytest
import torch

from ddpkernel.rank.state import randomness

DRAWS = (
    random.random,
    lambda: random.gauss(0, 1),
    numpy.random.rand,
    numpy.random.randn,
    lambda: torch.rand(1).item(),
)
MOVES = (*DRAWS, lambda: random.seed(3), lambda: numpy.random.seed(3), lambda: None)


@pytest.mark.parametrize("seed", range(5))
def test_going_back_to_any_look_gives_the_same_draws(seed):
    chance, looks = random.Random(seed), []
    randomness.use_device(cpu := torch.device("cpu"))
    for _ in range(200):
        if looks and chance.random() < 0.3:
            randomness.set_default_states(cpu, chance.choice(looks)[1])
        else:
            chance.choice(MOVES)()
        looks.append((randomness.look_at_defaults(), randomness.default_states(cpu)))
    for look, whole in looks:
        randomness.set_default_states(cpu, whole)
        expected = [draw() for draw in DRAWS]
        randomness.go_back_to_defaults(look)
        assert [draw() for draw in DRAWS] == expected
