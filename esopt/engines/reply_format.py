"""Finds out from a model's tokenizer how its replies are to be read."""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from esopt.engines.chat import Chat
from esopt.errors import EsoptError
from esopt.text.messages import Message
from esopt.text.replies import ReplyFormat

# transformers has response templates for these model types. Other models often write their calls as one of them does.
MODEL_TYPES = ("qwen3", "qwen3_5", "gemma4")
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
    from transformers.cli.serving.utils import get_response_template

    for model_type in MODEL_TYPES:
        config: Any = SimpleNamespace(model_type=model_type)
        native = ReplyFormat(special, get_response_template(tokenizer, config), native_tools=True)
        with suppress(ValueError):
            if native.message(exchange.rpartition(QUESTION)[2]).get("tool_calls") == [CALL]:
                return replace(native, prompt=prompt)
    return found
