"""Replies in progress, and the rule that ends them on every engine."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from esopt.config import SamplingConfig
from esopt.engines.chat import Chat
from esopt.engines.protocol import Reply, Request


@dataclass(eq=False)
class Draft:
    """A request and its reply so far."""

    request: Request
    tokens: "array[int]" = field(init=False)  # the prompt, then the reply

    def __post_init__(self) -> None:
        self.tokens = array("q", self.request.prompt)

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


def end_tokens(generation_config: Any, chat: Chat) -> set[int]:
    ends = generation_config.eos_token_id
    return {*(ends if isinstance(ends, list) else [ends]), chat.tokenizer.eos_token_id} - {None}


class Finisher:
    def __init__(self, config: SamplingConfig, chat: Chat, end_tokens: set[int]) -> None:
        self.config = config
        self.chat = chat
        self.end_tokens = end_tokens
        self._stop_span = max((len(stop.encode()) for stop in config.stop), default=0) + 1  # a token is >= 1 byte

    def extend(self, draft: Draft, token: int) -> Reply | None:
        """Add the token, and return the reply if that ends it."""
        draft.tokens.append(token)
        stops, length = self.config.stop, draft.reply_length
        span = min(self._stop_span, length)
        tail = self.chat.decode(draft.tokens[-span:], after=draft.tokens[-span - 1]) if stops else ""
        at_end_token = token in self.end_tokens
        stopped = at_end_token or any(stop in tail for stop in stops)
        if not stopped and length < draft.request.max_tokens:
            return None
        tokens = draft.tokens[-length:].tolist()
        text = self.chat.decode(tokens[:-1] if at_end_token else tokens, after=draft.request.prompt[-1])
        end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
        return Reply(draft.request.episode, tokens, text[:end], cut_off=not stopped)
