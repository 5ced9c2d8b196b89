"""Between chat messages and tokens."""

from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from jinja2 import TemplateError

from esopt.errors import EsoptError

Message = dict[str, Any]


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.rewritten_tail = cache(self._rewritten_tail)

    def render(self, messages: list[Message], thinking: bool, tools: list[Any] | None = None) -> str:
        """The prompt for the assistant's next turn. docs/environments.md describes `prefix` and the role `raw`."""
        if any(message["role"] == "raw" for message in messages):
            return self._raw(messages)
        messages, prefix = _without_prefixes(messages)
        return self._templated(messages, thinking, tools) + prefix

    def _raw(self, messages: list[Message]) -> str:
        if [message["role"] for message in messages] not in (["raw"], ["system", "raw"]):  # a skill is a system message
            raise EsoptError("A message with the role raw is the whole prompt: only a system message may go with it.")
        adds_bos = self.tokenizer("x")["input_ids"][0] == self.tokenizer.bos_token_id
        return (self.tokenizer.bos_token if adds_bos else "") + "\n\n".join(map(_text, messages))

    def _templated(self, messages: list[Message], thinking: bool, tools: list[Any] | None) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, enable_thinking=thinking
            )
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise EsoptError(f"The model's chat template refuses the messages ({roles}): {error}") from error

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _rewritten_tail(self, thinking: bool) -> int:
        """How many tokens at the end of a prompt the next turn's prompt lacks, such as an empty thinking block."""
        turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
        first, second = self.encode([self.render(turns[:1], thinking), self.render(turns, thinking)])
        kept = next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
        return len(first) - kept


def _without_prefixes(messages: list[Message]) -> tuple[list[Message], str]:
    """The messages, with each answered prefix joined to its reply, and the prefix that still awaits one."""
    joined, prefix = [], ""
    for message, following in zip_longest(messages, messages[1:]):
        if not message.get("prefix"):
            joined.append(message | {"content": prefix + _text(message)} if prefix else message)
            prefix = ""
        elif message["role"] == "assistant" and (following is None or following["role"] == "assistant"):
            prefix += _text(message)
        else:
            raise EsoptError("A prefix must be an assistant message, and come last or just before the reply it began.")
    return joined, prefix


def _text(message: Message) -> str:
    if not isinstance(content := message.get("content"), str):
        raise EsoptError(f"The content of a raw prompt or a prefixed reply must be a string, not {content!r:.200}.")
    return content
