"""Chat messages as users write them, and the one plain form in which a template is given them."""

import json
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from esopt.errors import EsoptError

Message = dict[str, Any]


def check_messages(messages: Any) -> None:
    """Refuse a chat that no template could show, with the cause."""
    plain_messages(messages)


def plain_messages(messages: Any) -> tuple[list[Message], str]:
    """The messages with text as their content, and the prefix that the next reply continues."""
    if not (isinstance(messages, list) and messages):
        raise EsoptError(f"A chat must be a list of messages, not {messages!r:.200}.")
    plain = [_plain(message) for message in messages]
    roles = [message["role"] for message in plain]
    if "raw" in roles and roles not in (["raw"], ["system", "raw"]):  # a skill is a system message
        raise EsoptError("A message with the role raw is the whole prompt: only a system message may go with it.")
    if "raw" in roles and not plain[-1]["content"]:
        raise EsoptError("A raw prompt must have some text for the model to continue.")
    return _without_prefixes(plain)


def _plain(message: Any) -> Message:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str) and message["role"]):
        raise EsoptError(f"A chat message must be a dict with a role and content, not {message!r:.200}.")
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    if "tool_calls" in plain:
        calls = plain["tool_calls"]
        plain["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif message.get("content") is None and not (message["role"] == "assistant" and "content" in message):
        raise EsoptError(f"This {message['role']} message has no content: {message!r:.200}.")
    return plain | {"content": _text(plain.get("content", ""), message["role"])}


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    is_list = isinstance(content, list)
    if is_list and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)  # as the templates do that know parts
    has_media = is_list and any(isinstance(part, dict) and _is_media(str(part.get("type"))) for part in content)
    if role == "tool" and not has_media:
        return json.dumps(content, ensure_ascii=False)
    raise EsoptError(f"The content of a {role} message must be text or a list of text parts, not {content!r:.200}.")


def _is_media(part_type: str) -> bool:
    return any(kind in part_type for kind in ("image", "audio", "video"))


def _tool_call(call: Any) -> dict[str, Any]:
    """In transformers' shape, which has the arguments as a dict where OpenAI's has them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise EsoptError(f"A tool call must name a function, but is {call!r:.200}.")
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError):
        arguments = parsed if isinstance(parsed := json.loads(arguments), dict) else arguments
    own = {key: value for key, value in function.items() if value is not None and key not in ("id", "type")}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": own | {"arguments": arguments}}


def _without_prefixes(messages: list[Message]) -> tuple[list[Message], str]:
    """Each prefix that has been answered is joined to its reply."""
    joined, prefix = [], ""
    for message, following in zip_longest(messages, messages[1:]):
        if not message.pop("prefix", False):
            joined.append(message | {"content": prefix + message["content"]} if prefix else message)
            prefix = ""
        elif message["role"] == "assistant" and (following is None or following["role"] == "assistant"):
            prefix += message["content"]
        else:
            raise EsoptError("A prefix must be an assistant message, and come last or just before the reply it began.")
    if not joined:
        raise EsoptError("A prefix needs a message before it, to which it begins the reply.")
    return joined, prefix
