"""The user's function that is called after each generation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from esopt.engines import Engine
from esopt.errors import EsoptError
from esopt.es.update import Member
from esopt.tasks.episode import Episode


@dataclass(frozen=True)
class Generation:
    """What a hook is shown. The engine still holds the weights that these members were drawn around."""

    number: int
    members: Sequence[Member | None]  # None is the unperturbed model, which plays every row in a gradient method
    episodes: list[list[Episode]]  # [member][problem], without dropped problems
    rewards: list[float] | None  # None if every problem was dropped
    skill: str
    engine: Engine


Hook = Callable[[Generation], str | None]  # returns the skill from now on, or None to keep it


def call_hook(hook: Hook | None, generation: Generation) -> str | None:
    """The new skill, if the hook changes it."""
    if not hook:
        return None
    weights = generation.engine.checksum()
    skill = hook(generation)
    if generation.engine.checksum() != weights:
        raise EsoptError(
            f"Stopping: the hook changed the model's weights in generation {generation.number}. The history cannot "
            "record that, so evaluation and export would get another model. To change the update, see es.anchor and "
            "es.strategy."
        )
    if not isinstance(skill, str | None):
        raise EsoptError(f"A hook must return the new skill as text, or None; it returned {skill!r:.200}.")
    skill = skill and skill.encode(errors="replace").decode()  # half a surrogate pair cannot be saved
    return None if skill == generation.skill else skill
