"""Between chat messages and tokens."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import TemplateError

from esopt.errors import EsoptError

Message = dict[str, Any]


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.rewritten_tail = cache(self._rewritten_tail)

    def render(self, messages: list[Message], thinking: bool, tools: list[Any] | None = None) -> str:
        """The prompt for the assistant's next turn."""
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
