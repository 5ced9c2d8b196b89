"""Tokens, failures, success and the environment's metrics, counted the same way for every method."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from esopt.tasks.episode import FAILURES, Episode

METRIC_PREFIX = "info/"
MAX_METRICS = 100  # the commonest are kept, in case an environment makes up a new name for each episode


def success_rate(episodes: Sequence[Episode]) -> float | None:
    """None if the task never speaks of success. Otherwise an episode that did not counts as a miss."""
    if all(episode.success is None for episode in episodes):
        return None
    return fmean(episode.success or 0.0 for episode in episodes)


def mean_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each number in `info`, averaged over the episodes that gave it, under a name that is safe as a column's."""
    values: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            values[METRIC_PREFIX + re.sub(r"[^\w./-]", "_", name.lower())].append(value)
    commonest = sorted(values, key=lambda name: -len(values[name]))[:MAX_METRICS]
    return {name: fmean(values[name]) for name in sorted(commonest)}


def generation_stats(
    played: list[list[Episode]], kept: list[list[Episode]], rewards: list[float] | None, sigma: float | None, size: int
) -> dict[str, Any]:
    """Columns of train.csv. `kept` is `played` without the dropped problems."""
    return {
        "reward_mean": rewards and fmean(rewards),
        "reward_std": rewards and pstdev(rewards),
        "success_mean": success_rate([episode for row in kept for episode in row]),
        "sigma": sigma,
        **tally([episode for row in played for episode in row], size),
        "dropped_problems": len(played[0]) - len(kept[0]),
        **mean_metrics([episode for row in kept for episode in row]),
    }


def tally(episodes: Sequence[Episode], parameter_count: int) -> dict[str, Any]:
    turns = [turn for episode in episodes for turn in episode.turns]
    prompt_tokens, generated_tokens = sum(turn.prompt_length for turn in turns), sum(len(turn.tokens) for turn in turns)
    endings = Counter(episode.ending for episode in episodes)
    return {
        "episodes": len(episodes),
        "failed_episodes": sum(endings[ending] for ending in FAILURES),
        "prompt_tokens": prompt_tokens,
        "generated_tokens": generated_tokens,
        "flops": 2 * parameter_count * (prompt_tokens + generated_tokens),  # the paper's estimate
        "turns": len(turns),
        "cut_off_replies": sum(turn.cut_off for turn in turns),
    } | {f"failed_{ending}": endings[ending] for ending in FAILURES}
