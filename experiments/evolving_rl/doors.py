"""The easy variant: a task in which only a skill can carry what one episode found out to the next."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import esopt
from experiments.evolving_rl.task import SkillTask

COLOURS = ("red", "green", "blue", "yellow")
CHOICES = f"{', '.join(COLOURS[:-1])} or {COLOURS[-1]}"
PLACES = {
    "seen": "castle farm hotel museum station bank temple library garage office tower school church mill shop bakery",
    "validation": "cabin gallery airport stable clinic prison zoo inn",
    "unseen": "harbor studio factory chapel palace hospital theater stadium "
    "barn college embassy kitchen lighthouse pharmacy villa warehouse",
}
DOORS = ("north", "south", "east", "west")


class Doors(SkillTask):
    """All the doors of a place have one colour. Tests use new doors, of places that training saw and did not."""

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)

        def doors(kinds: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str, str, str]]:
            # Colours are dealt in turn, so that any constant answer wins exactly a quarter.
            places = [(kind, i, place) for kind in kinds for i, place in enumerate(PLACES[kind].split())]
            return [(place, door, COLOURS[i % len(COLOURS)], kind) for door in names for kind, i, place in places]

        self.problems = {
            "train": doors(("seen",), DOORS),
            "library": doors(tuple(PLACES), DOORS),
            "validation": doors(("seen", "validation"), ("side",)),
            "eval": doors(("seen", "unseen"), ("back",)),
        }

    def describe(self, problem: esopt.Problem) -> str:
        return self.item(problem)[0]

    def kind(self, problem: esopt.Problem) -> str:
        return "seen" if self.item(problem)[3] == "seen" else "unseen"

    def factory(self, problem: esopt.Problem) -> Callable[[], Any]:
        return partial(Door, *self.item(problem)[:3])


class Door:
    """Only the first try counts. After a wrong one the colour is told, too late for this episode."""

    def __init__(self, place: str, door: str, colour: str) -> None:
        self.question, self.colour, self.told = f"Name the color of the {door} door of the {place}.", colour, False

    def reset(self, seed: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        return [
            {"role": "system", "content": f"A door opens to its color: {CHOICES}."},
            {"role": "user", "content": self.question},
            {"role": "assistant", "content": "The door is", "prefix": True},
        ], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        named = set(re.findall(r"\w+", esopt.final_answer(reply).lower())) & set(COLOURS)
        won = not self.told and named == {self.colour}
        done, self.told = won or self.told, True
        return f"Wrong. It is {self.colour}.", float(won), done, False, {"success": won, "max_tokens": 1}
