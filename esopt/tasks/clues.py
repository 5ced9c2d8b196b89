"""The quickstart: each turn's clue names two places, and the agent must go to the one that has the key."""

import random
import re
from functools import partial
from typing import Any

from esopt.tasks.base import Task
from esopt.tasks.environments.protocol import Factory
from esopt.tasks.episode import Problem
from esopt.text.thinking import final_answer

# The key's place comes first in three forms and last in three, so position alone gives nothing away.
FORMS = (
    "The key was moved from the {decoy} to the {place}.",
    "The key is not in the {decoy} but in the {place}.",
    "The {decoy} is empty, so try the {place}.",
    "The key is in the {place}, not the {decoy}.",
    "The key was taken to the {place} from the {decoy}.",
    "Search the {place} instead of the {decoy}.",
)
CLUE_PLACES = {
    "train": "hall porch kitchen garden cellar library garage office tower cave "
    "forest market school church bedroom mill shop field river beach closet lobby gym lab pool camp prison zoo "
    "bakery gallery airport island desert mine tunnel stable pantry clinic court hut inn pond town city hill dock",
    "validation": "castle farm hotel museum station bank bridge lake temple village yard cabin",
    "eval": "harbor park shed studio factory chapel palace valley hospital meadow basement theater",
}
OPENING = [
    {"role": "system", "content": "You look for a key. Reply with: go <place>"},
    {"role": "user", "content": "The key was moved from the attic to the barn."},
    {"role": "assistant", "content": "go barn"},
]


class CluesEnv:
    """The reward is the share of clues followed. Success is following all of them."""

    forms = FORMS

    def __init__(self, horizon: int, places: list[str]) -> None:
        self.horizon, self.places = horizon, places

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.seed, self.random = seed, random.Random(seed)
        self.turn = self.followed = 0
        return [*OPENING, {"role": "user", "content": self.next_clue()}], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        self.followed += re.findall(r"\w+", final_answer(reply).lower()) == ["go", self.place]
        if self.turn < self.horizon:
            return self.next_clue(), 0.0, False, False, {"success": False}
        return "", self.followed / self.horizon, True, False, {"success": self.followed == self.horizon}

    def next_clue(self) -> str:
        self.place, decoy = self.random.sample(self.places, 2)
        # Forms are dealt from shuffled decks that run on from one seed to the next, so even a small batch has them
        # all. A lopsided batch would reward guessing by position.
        deck, card = divmod(self.seed * self.horizon + self.turn, len(self.forms))
        form = random.Random(f"deck {deck}").sample(self.forms, len(self.forms))[card]
        return form.format(place=self.place, decoy=decoy)


class CluesTask(Task):
    def factory(self, problem: Problem) -> Factory:
        return partial(CluesEnv, self.config.horizon, CLUE_PLACES[problem.split].split())
