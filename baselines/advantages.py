"""How much better than expected each turn turned out."""

from collections.abc import Sequence

from esopt import Episode, z_scores

EPSILON = 1e-6  # the paper's


def group_advantages(table: list[list[Episode]]) -> list[float]:
    """GRPO: an episode's z-score among those on its problem, for each of its turns. The table is [sample][problem]."""
    scores = [z_scores([episode.reward for episode in group], EPSILON) for group in zip(*table, strict=True)]
    return [
        scores[problem][sample]
        for sample, row in enumerate(table)
        for problem, episode in enumerate(row)
        for _ in episode.turns
    ]


def turn_rewards(episode: Episode) -> list[float]:
    """They add up to the episode's reward: where a failure has replaced that, the last turn makes up the difference."""
    earlier = [turn.reward for turn in episode.turns[:-1]]
    return [*earlier, episode.reward - sum(earlier)] if episode.turns else []


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, gae_lambda: float) -> list[float]:
    """PPO: generalised advantage estimation over one episode, with a turn as the time step.

        delta_t = r_t + gamma * V_{t+1} - V_t        A_t = delta_t + gamma * lambda * A_{t+1}

    V is 0 after the last turn, also where a budget cut the episode short: what it earned until then is its score.
    """
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * gae_lambda * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]
