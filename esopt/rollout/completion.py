"""Single replies, with no environment."""

from collections.abc import Sequence
from dataclasses import replace

from esopt.config import SamplingConfig
from esopt.engines.protocol import Engine, Reply, Request
from esopt.errors import EsoptError
from esopt.es.update import Member
from esopt.rollout.requests import batches_of, context_of, no_room, opened, why_unfit
from esopt.seeds import derive_seed
from esopt.text.messages import Message


def complete(
    engine: Engine,
    members: Sequence[Member | None],
    prompts: Sequence[list[Message]],
    sampling: SamplingConfig,
    seed: int = 0,
) -> list[Reply]:
    """One reply from each member to its own prompt, with no environment: for test-time search."""
    if len(prompts) != len(members):
        raise EsoptError(f"complete() needs one prompt for each of the {len(members)} members; got {len(prompts)}.")
    chat, context = engine.chat, context_of(engine, sampling)
    texts = [chat.render(prompt, sampling.thinking) for prompt in prompts]
    if huge := next((text for text in texts if chat.far_exceeds(text, context)), None):
        raise EsoptError(no_room(f"{len(huge):,} characters", context))
    tokens = chat.encode(texts)
    if cause := next(filter(None, (why_unfit(prompt, context) for prompt in tokens)), None):
        raise EsoptError(cause)
    replies: list[Reply] = []
    for group in batches_of(engine, members):
        requests = [
            Request(i, i - group.start, prompt, min(sampling.max_tokens, context - len(prompt)), derive_seed(seed, i))
            for i, prompt in enumerate(tokens[group], group.start)
        ]
        replies += answer(engine, members[group], requests, sampling)[0]
    replies.sort(key=lambda reply: reply.episode)
    return [
        replace(r, text=opened(r.text, chat.opened_thinking(prompts[r.episode], sampling.thinking))) for r in replies
    ]


def answer(
    engine: Engine, members: Sequence[Member | None], requests: Sequence[Request], sampling: SamplingConfig
) -> tuple[list[Reply], int]:
    """The replies from one decoder, and how many tokens it computed."""
    replies: list[Reply] = []
    with engine.decoder(members, sampling) as decoder:
        for request in requests:
            decoder.submit(request)
        while decoder.busy:
            replies += decoder.step()
        return replies, decoder.computed_tokens
