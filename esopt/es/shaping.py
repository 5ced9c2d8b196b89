"""From the members' rewards to their coefficients in the update. A shaping is a plain function."""

import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise

Shaping = Callable[[list[float]], Sequence[float]]

ROUNDING = 1e-12  # relative to the rewards' size: thousands of times what one float64 operation loses


def z_scores(rewards: Sequence[float], epsilon: float = 0.0) -> list[float]:
    """The paper's shaping. Without an epsilon, it does not depend on the rewards' scale."""
    rewards = rewards if epsilon else merge_near_ties(rewards)
    mean, deviation = statistics.mean(rewards), statistics.pstdev(rewards)  # in exact fractions, so ties give 0
    return [(reward - mean) / (deviation + epsilon) if deviation else 0.0 for reward in rewards]


def ranks(rewards: Sequence[float]) -> list[float]:
    """Equal rewards share their mean rank. The ranks are standardised, so alpha means what it does for z-scores."""
    ordered = sorted(rewards)
    return z_scores([(bisect_left(ordered, reward) + bisect_right(ordered, reward)) / 2 for reward in rewards])


SHAPINGS: dict[str, Shaping] = {"z_score": z_scores, "rank": ranks}


def merge_near_ties(rewards: Sequence[float], size: float = 0.0) -> list[float]:
    """Rewards that differ only by rounding become equal. `size` is that of any larger numbers they were summed from."""
    merged = {reward: reward for reward in rewards}
    for lower, higher in pairwise(sorted(merged)):
        if higher - lower <= ROUNDING * max(size, abs(lower), abs(higher)):
            merged[higher] = merged[lower]
    return [merged[reward] for reward in rewards]
