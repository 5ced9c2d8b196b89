"""What episodes and single replies have in common: the context's limit, and which members share a decoder."""

from collections.abc import Sequence
from itertools import groupby

from esopt.config import SamplingConfig
from esopt.engines.protocol import Engine
from esopt.es.update import Member
from esopt.text.thinking import unclosed_opening


def opened(text: str, opening: str) -> str:
    """A reply that never leaves the thinking which the template opened would otherwise read as an answer."""
    return opening + text if opening and unclosed_opening(opening + text) else text


def why_unfit(prompt: list[int], context: int) -> str | None:
    if not prompt:
        return "The prompt has no tokens for the model to continue."
    return no_room(f"{len(prompt):,} tokens", context) if len(prompt) >= context else None


def no_room(size: str, context: int) -> str:
    return f"A prompt of {size} leaves no room in a context of {context:,} tokens."


def context_of(engine: Engine, sampling: SamplingConfig) -> int:
    return min(sampling.max_context or engine.context, engine.context)


def batches_of(engine: Engine, members: Sequence[Member | None]) -> list[slice]:
    """Runs of neighbours that are of one kind, and that one decoder can hold."""
    groups, start = [], 0
    for _, alike in groupby(members, key=lambda member: member and member.kind):
        end, size = start + len(list(alike)), engine.capacity(members[start])
        groups += [slice(first, min(first + size, end)) for first in range(start, end, size)]
        start = end
    return groups
