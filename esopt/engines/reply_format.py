"""Finds out from a model's tokenizer how its replies are to be read."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from esopt.engines.chat import Chat
from esopt.errors import EsoptError
from esopt.text.messages import Message
from esopt.text.replies import ReplyFormat

QUESTION = "A question."
CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "tide"}}}


def find_reply_format(chat: Chat, thinking: bool, tools: list[Any] | None) -> ReplyFormat:
    """Tools are native if the chat template shows them whole, and a response template reads back its call."""
    tokenizer = chat.tokenizer
    asked: list[Message] = [{"role": "user", "content": QUESTION}]
    special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    own = getattr(tokenizer, "response_template", None)
    found = ReplyFormat(special, own, chat.render(asked, thinking) if own else "")
    if not tools:
        return found
    called: list[Message] = [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "name": "look_up", "content": "A result."},
    ]
    try:
        prompt, exchange = chat.render(asked, thinking, tools), chat.render(asked + called, thinking, tools)
    except EsoptError:
        return found
    # What `transformers serve` uses for tokenizers that have none. Other models often write calls in the same ways.
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    for template in [own] if own else _RESPONSE_TEMPLATE_FALLBACKS.values():
        native = ReplyFormat(special, template, native_tools=True)
        with suppress(ValueError):
            if native.message(exchange.rpartition(QUESTION)[2]).get("tool_calls") == [CALL]:
                return replace(native, prompt=prompt)
    return found
