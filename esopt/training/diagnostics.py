"""Tells the person running what looks wrong, once, and stops a run whose failures persist."""

import logging
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from esopt.config import Config
from esopt.errors import EsoptError
from esopt.tasks.episode import FAILURES, Ending, Episode, member_rewards

log = logging.getLogger(__name__)

PERSISTENT = 3  # generations in a row; one small batch proves little


def same_replies(first: Sequence[Episode], second: Sequence[Episode]) -> float:
    """The share of problems that two members played alike, token for token."""
    return fmean(
        [turn.tokens for turn in a.turns] == [turn.tokens for turn in b.turns]
        for a, b in zip(first, second, strict=True)
    )


def has_collapsed(table: list[list[Episode]], base_reward: float, kept_share: float) -> bool:
    """Do members keep less than this share of the base model's reward? It is measured from 0, or a lower worst."""
    rewards = [episode.reward for row in table for episode in row]
    floor = min(0.0, *rewards)
    return fmean(rewards) - floor < kept_share * (base_reward - floor)


def breakdown(episodes: Sequence[Episode], lost_share: float) -> str | None:
    """Why these episodes say next to nothing about the model, if so."""
    if lost_share > 0.5:
        cause = next(episode.error for episode in episodes if episode.ending is Ending.INFRASTRUCTURE)
        return f"{lost_share:.0%} of the problems had infrastructure errors, even after retries:\n{cause}"
    if all(episode.ending in FAILURES for episode in episodes):
        return f"every episode failed:\n{episodes[0].error}"
    return None


class Diagnostics:
    def __init__(self, config: Config, if_tied: str = "") -> None:
        self.config, self._if_tied = config, if_tied
        self.base_reward: float | None = None
        self._said: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._members_have_differed = False

    def check_episodes(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if episode.ending is Ending.INFRASTRUCTURE:
                self._say(episode.ending, f"A problem is left out after an infrastructure error:\n{episode.error}")
            elif episode.ending in FAILURES:
                text = f"An episode failed ({episode.ending}) and got the failure reward, {episode.reward:g}."
                self._say(episode.ending, f"{text} Later ones are only counted.\n{episode.error}")
        cut_off = [turn.cut_off for episode in episodes for turn in episode.turns]
        if cut_off and fmean(cut_off) > 1 / 3:
            limit = f"sampling.max_tokens={self.config.sampling.max_tokens}"
            self._say("cut off", f"{fmean(cut_off):.0%} of replies hit their token limit. Consider raising {limit}.")
        if fmean(episode.ending is Ending.TURN_BUDGET for episode in episodes) > 0.5:
            self._say("turns", "Most episodes ran out of turns (task.horizon, sampling.max_turns) before they ended.")

    def check_generation(self, table: list[list[Episode]], kept: list[list[Episode]], sigma: float | None) -> None:
        """`kept` is `table` without the dropped problems. A gradient method has no sigma."""
        episodes = [episode for row in table for episode in row]
        self.check_episodes(episodes)
        cause = breakdown(episodes, 1 - len(kept[0]) / len(table[0]))
        if self._persists("broken", bool(cause)):
            raise EsoptError(f"Stopping: in {self._streaks['broken']} generations in a row, {cause}")
        if not cause and sigma is None:
            self._check_groups(kept)
        elif not cause and sigma:
            self._check_sigma(kept, sigma)

    def _check_groups(self, table: list[list[Episode]]) -> None:
        solved = all(episode.success for row in table for episode in row)
        tied = all(len({episode.reward for episode in group}) == 1 for group in zip(*table, strict=True))
        if self._persists("tied", tied and not solved and len(table) > 1):
            self._say(
                "tied",
                "On each problem every episode scored the same, so rewards give nothing to learn from. "
                f"{self._if_tied} If the task is too hard or too easy, change it or give partial rewards.",
            )

    def _check_sigma(self, table: list[list[Episode]], sigma: float) -> None:
        rewards = member_rewards(table)
        base, at = self.base_reward, f"at sigma {sigma:.3g}"
        solved = all(episode.success for row in table for episode in row)
        alike = all(same_replies(table[0], row) == 1 for row in table[1:])
        self._members_have_differed |= not alike
        tied = not solved and not alike and len(set(rewards)) == 1
        collapsed = base is not None and not alike and max(rewards) < base and has_collapsed(table, base, 0.25)
        # Members that once differed and now all succeed in the same way have learnt the task.
        if self._persists("alike", alike) and not (solved and self._members_have_differed):
            self._say(
                "alike", f"Members are all alike {at}: they gave the same replies. Raise es.sigma; see `esopt probe`."
            )
        if self._persists("collapsed", collapsed):
            scores = f"they score {fmean(rewards):.3g} where the base model scores {base:.3g}"
            self._say("collapsed", f"Members have collapsed {at}: {scores}. Lower es.sigma; see `esopt probe`.")
        if self._persists("tied", tied and not collapsed):
            self._say(
                "tied",
                f"Every member scored {rewards[0]:.3g} {at}, so nothing was learnt. If members have collapsed, lower "
                "es.sigma (see `esopt probe`). If the task is too hard or too easy, change it or give partial rewards.",
            )

    def _persists(self, symptom: str, present: bool) -> bool:
        """Call once a generation."""
        self._streaks[symptom] = self._streaks[symptom] + 1 if present else 0
        return self._streaks[symptom] >= min(PERSISTENT, self.config.schedule.generations)

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning(message)
