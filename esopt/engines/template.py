"""A model's chat template, held to one rule: all that a chat holds reaches the prompt, as text.

Templates drop what they do not know without a word. So each new shape of chat is first rendered with a numbered
marker in place of every text, in each of the forms that templates ask for, until one form shows all the markers.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from string import ascii_letters
from typing import Any, NamedTuple

from jinja2 import TemplateError

from esopt.engines.control_tokens import Quoter
from esopt.errors import EsoptError
from esopt.text.messages import Message
from esopt.text.thinking import BLOCKS

TODAY = datetime(2026, 1, 1)  # for templates that print the date: no prompt may depend on the clock
# Fields that a template may leave out: bookkeeping, and the thinking of earlier turns.
OPTIONAL = frozenset(("role", "type", "id", "tool_call_id", "required", "reasoning_content", "thinking", "reasoning"))
NAMED_BY_USER = ("arguments", "properties")  # their keys are text to be shown too
FIRST_MARKER = 770_000_000
_THINKING_MARKER = re.compile("|".join(map(re.escape, (*BLOCKS, *BLOCKS.values()))))


class TextRefused(EsoptError):
    """The template takes chats of this shape, and not this one's text. A reply can cause that, as by being empty."""


class Form(NamedTuple):
    content_in_parts: bool
    arguments_as_json: bool

    def of(self, message: Message) -> Message:
        if self.content_in_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.arguments_as_json and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_json_arguments, message["tool_calls"]))}
        return message


FORMS = [Form(*choice) for choice in product((False, True), repeat=2)]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._form = lru_cache(1024)(self._find_form)

    def check(self, messages: list[Message], thinking: bool, tools: list[Any] | None) -> Form:
        """Refuse chats of this shape, if the template would not show them whole."""
        return self._form(json.dumps(_Markers().chat(messages, tools)), thinking)

    def render(self, messages: list[Message], thinking: bool, tools: list[Any] | None) -> str:
        """`messages` are plain ones."""
        try:
            form = self.check(messages, thinking, tools)
        except EsoptError as error:  # the model chooses the shape of its calls, such as two where a template takes one
            if any("tool_calls" in message for message in messages):
                raise TextRefused(str(error)) from error
            raise
        quoted = list(map(self._quoted_message, messages))
        try:
            prompt = self._apply(list(map(form.of, quoted)), thinking, _quoted(tools, self.quote))
        except EsoptError as error:
            raise TextRefused(str(error)) from error
        position = 0
        for number, message in enumerate(quoted, 1):
            text = message["content"].strip()
            if message["role"] == "assistant":  # a template may keep or drop the thinking
                text = _THINKING_MARKER.split(text)[-1].strip()
            if (found := prompt.find(text, position)) >= 0:
                position = found + len(text)
            elif text not in prompt and json.dumps(text, ensure_ascii=False)[1:-1] not in prompt:
                raise TextRefused(
                    f"The model's chat template changes the text of message {number} ({message['role']}): {text!r:.200}"
                )
        return prompt

    @cached_property
    def quote(self) -> Quoter:
        """Control tokens are the special ones, and any other added token that the template can write."""
        source = str(self.tokenizer.chat_template)
        added = self.tokenizer.added_tokens_decoder.values()
        return Quoter(t.content for t in added if t.special or (t.content in source and not t.content.isspace()))

    @cached_property
    def quote_reply(self) -> Quoter:
        """A reply keeps the markup that the model writes inside a turn, so a template can still find its thinking."""
        between_turns = ""
        for answering in ("user", "tool"):
            with suppress(EsoptError):
                between_turns += self._apply(
                    [{"role": r, "content": "x"} for r in ("user", "assistant", answering)], False
                )
        if not between_turns:
            return self.quote
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        in_markers = [[t for t in self.quote.tokens if t in marker] for pair in BLOCKS.items() for marker in pair]
        thinking = {tokens[0] for tokens in in_markers if len(tokens) == 1}
        return Quoter({token for token in self.quote.tokens if token in special or token in between_turns} - thinking)

    def _quoted_message(self, message: Message) -> Message:
        quote = self.quote_reply if message["role"] == "assistant" else self.quote
        return _quoted(message | {"content": ""}, self.quote) | {"content": quote(message["content"])}

    def _find_form(self, marked_chat: str, thinking: bool) -> Form:
        messages, tools, places = json.loads(marked_chat)
        causes: list[tuple[int, str]] = []  # each with the number of texts that it keeps from the prompt
        for form in FORMS:
            try:
                prompt = self._apply(list(map(form.of, messages)), thinking, tools)
            except EsoptError as error:
                causes.append((len(places), str(error)))
                continue
            shown = set(map(int, re.findall(r"77\d{7}", prompt)))
            if missing := [place for marker, place in enumerate(places, FIRST_MARKER) if marker not in shown]:
                more = f" and {len(missing) - 1} more texts" if missing[1:] else ""
                causes.append((len(missing), f"The model's chat template leaves out {missing[0]}{more}."))
            elif not re.search(r"""['"]text['"]: ?['"]m77""", prompt):  # a list of parts, printed as code
                return form
        _, cause = min(
            causes, key=lambda found: found[0], default=(0, "The model's chat template shows no plain text.")
        )
        raise EsoptError(f"{cause} Give that in another way, such as in a user message, or use another model.")

    def _apply(self, messages: list[Message], thinking: bool, tools: list[Any] | None = None) -> str:
        source = self.tokenizer.get_chat_template(tools=tools or None)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=_STOPPED_CLOCK + source if "strftime_now" in source else source,
                add_generation_prompt=True,
                tokenize=False,
                enable_thinking=thinking,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages[:8]) + ", ..." * (len(messages) > 8)
            reason = str(error).rstrip(".")
            raise EsoptError(f"The model's chat template refuses the messages ({roles}): {reason}.") from error


class _Markers:
    """Replaces each text and number by the next marker, and notes where that stands."""

    def __init__(self) -> None:
        self.places: list[str] = []

    def chat(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], Any, list[str]]:
        marked = []
        for number, message in enumerate(messages, 1):
            as_is = {"name"} if message["role"] == "tool" else set()  # the call that it answers has shown that
            as_is |= {"content"} if "tool_calls" in message and not message["content"] else set()
            place = f"message {number} ({message['role']})"
            marked.append(message | self._mark({k: v for k, v in message.items() if k not in as_is}, place))
        return marked, self._mark(tools, "tools"), self.places

    def _mark(self, value: Any, place: str, named_by_user: bool = False) -> Any:
        if isinstance(value, list):
            return [self._mark(item, f"{place}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, dict) and named_by_user:
            return {self._mark(k, f"{place}.{k}"): self._mark(item, f"{place}.{k}") for k, item in value.items()}
        if isinstance(value, dict):
            return {
                key: item if key in OPTIONAL else self._mark(item, f"{place}.{key}", key in NAMED_BY_USER)
                for key, item in value.items()
            }
        if value is None or isinstance(value, bool):
            return value
        self.places.append(place)
        marker = FIRST_MARKER + len(self.places) - 1
        return f"m{marker}" if isinstance(value, str) else marker


def _quoted(value: Any, quote: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_quoted(key, quote): _quoted(item, quote) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item, quote) for item in value]
    return quote(value) if isinstance(value, str) else value


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


# transformers hands templates plain data only, so its clock is shadowed by a macro, and not by a function of ours.
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in ascii_letters if letter not in "EOs"]
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{directive}', {TODAY.strftime(directive)!r})" for directive in _DIRECTIVES)
    + " }}{% endmacro %}"
)
