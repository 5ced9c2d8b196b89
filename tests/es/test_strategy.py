import math
import random

import numpy as np
import pytest

from esopt import ES, ESConfig, EsoptError
from esopt.es.shaping import z_scores
from esopt.es.strategy import cosine_sigma


def test_z_scores_use_the_population_deviation():
    generator = random.Random(0)
    for size in range(2, 40):
        rewards = np.array([generator.uniform(-5, 5) for _ in range(size)])
        assert z_scores(list(rewards)) == pytest.approx((rewards - rewards.mean()) / rewards.std(), rel=1e-12)


def test_sigma_follows_a_cosine_and_then_stays():
    config = ESConfig(generations=100, sigma=1e-3, sigma_end=2.5e-4)
    assert cosine_sigma(config, 0) == pytest.approx(1e-3)
    assert cosine_sigma(config, 33) == pytest.approx(2.5e-4 + 7.5e-4 * 0.75)  # cos(pi / 3) = 1 / 2
    assert cosine_sigma(config, 99) == cosine_sigma(config, 150) == 2.5e-4


def test_equal_ends_give_vanilla_es():
    assert {cosine_sigma(ESConfig(sigma=5e-4, sigma_end=5e-4), done) for done in range(100)} == {5e-4}


def test_members_change_only_on_tell_and_never_repeat():
    es = ES(ESConfig(population=8, noise="shared"), parameter_count=10**6)
    seen = []
    for _ in range(20):
        assert es.ask() == es.ask()
        seen += [member for member, _ in es.tell(range(8)).terms]
    assert len({member.seed for member in seen}) == 160
    assert len({member.table for member in seen}) == 20


def test_sigma_zero_makes_no_update():
    es = ES(ESConfig(population=2, generations=2, sigma_end=0), 1)
    assert any(es.tell([0, 1]).sums[0].coefficients)
    assert not any(es.tell([0, 1]).sums[0].coefficients)


@pytest.mark.parametrize("rewards", [[1.0], [1.0, math.nan], [1.0, None], [math.inf, 0]])
def test_bad_rewards_are_refused(rewards):
    es = ES(ESConfig(population=2), 1)
    with pytest.raises(EsoptError, match="2 finite rewards"):
        es.tell(rewards)
    assert es.completed == 0
