"""A model's reply as text, as tokens, and as a chat message with tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from esopt.text.messages import Message
from esopt.text.thinking import final_answer

_CALL = re.compile(r"<tool_call>\s*")


class SampledText(str):
    """A reply that also knows the tokens that were sampled for it, with the end token that its text lacks."""

    tokens: Sequence[int]

    def __new__(cls, text: str, tokens: Sequence[int] = ()) -> "SampledText":
        made = super().__new__(cls, text)
        made.tokens = tokens
        return made


def tokens_of(reply: str) -> list[int]:
    """A reply that was typed or made up has none."""
    return list(reply.tokens) if isinstance(reply, SampledText) else []


@dataclass(frozen=True)
class ReplyFormat:
    """How one model writes its replies. The defaults suit any model, with tool calls in the text format."""

    special_tokens: dict[int, str] = field(default_factory=dict)
    response_template: dict[str, Any] | None = None  # for transformers' response parser
    prompt: str = ""  # any prompt, from which that parser learns how the chat template begins a reply
    native_tools: bool = False  # does the chat template show the tools, and the response template read their calls?

    def plain(self, reply: str) -> str:
        """As `tokenizer.decode` gives it with `skip_special_tokens`."""
        for token in self.special_tokens.values():
            reply = reply.replace(token, "")
        return str(reply)

    def message(self, reply: str, tools: list[Any] | None = None) -> Message:
        """Raises ValueError if the reply has a tool call that cannot be read."""
        if not self.response_template:
            return {"role": "assistant", "content": self.plain(reply)}
        from transformers.utils.chat_parsing import parse_response

        # Some formats close a call with the end token.
        ending = "".join(self.special_tokens.get(token, "") for token in tokens_of(reply)[-1:])
        text = reply.removesuffix(ending) + ending
        try:
            parsed = parse_response(text, self.response_template, prefix=self.prompt, tools=tools)
        except (TypeError, KeyError, AttributeError, RecursionError) as error:  # valid JSON of the wrong shape
            raise ValueError(str(error)) from error
        calls = {"tool_calls": list(map(_call, parsed["tool_calls"]))} if parsed.get("tool_calls") else {}
        return parsed | {"role": "assistant", "content": self.plain(parsed.get("content") or "")} | calls

    def agent_message(self, reply: str, tools: list[Any]) -> Message:
        """Like `message`, for a model that was offered tools: in its own format, or else in the text format."""
        if self.native_tools:
            return self.message(reply, tools)
        answer = final_answer(reply)
        calls: list[dict[str, Any]] = []
        content, position = answer.partition("<tool_call>")[0], 0
        while opening := _CALL.search(answer, position):
            try:  # the JSON ends the call, since a string inside it may hold any tag
                found, position = json.JSONDecoder().raw_decode(answer, opening.end())
            except RecursionError as error:
                raise ValueError("it is nested too deeply") from error
            calls += map(_call, found if isinstance(found, list) else [found])
        if not calls:
            return {"role": "assistant", "content": self.plain(reply)}
        return {"role": "assistant", "content": self.plain(content).strip(), "tool_calls": calls}


def _call(written: Any) -> dict[str, Any]:
    function = written.get("function", written) if isinstance(written, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError('it needs a "name"')
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise ValueError('its "arguments" must be an object')
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
