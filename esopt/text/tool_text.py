"""The text format for tools, which any chat template can show. docs/tools.md states it, and `replies` reads it."""

import json
from typing import Any

from esopt.text.messages import Message, plain_messages

INSTRUCTIONS = """\
You can call these tools:
{tools}
To call one, reply with <tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>"""


def with_tools_as_text(chat: list[Message], tools: list[Any]) -> list[Message]:
    """The chat with its tools, and any earlier calls and results, in system, user and assistant messages."""
    messages, prefix = plain_messages(chat)
    shown: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.pop("tool_calls", ())]
            shown.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        elif before.get("role") == "tool":
            shown[-1]["content"] += f"\n{result_as_text(message['content'])}"
        else:
            shown.append({"role": "user", "content": result_as_text(message["content"])})
    # Some templates refuse a system message, so none is added.
    parts = [INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools)), shown[0]["content"]]
    shown[0]["content"] = "\n\n".join(reversed(parts) if shown[0]["role"] == "system" else parts)
    return shown + [{"role": "assistant", "content": prefix, "prefix": True}] * bool(prefix)


def result_as_text(result: str) -> str:
    return f"Result: {result}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
