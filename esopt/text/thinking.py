"""Tells a model's thinking from its answer. Every grader and parser reads a reply through `final_answer`."""

import re

# Blocks of thinking, by their opening and closing markers. Where the prompt opened one, a reply has only the closing.
BLOCKS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<thinking>": "</thinking>",  # these two are what prompts ask for
    "<reasoning>": "</reasoning>",
}
# Other models reply with several messages. One with such a header is thinking, up to the marker that ends any message.
THINKING_MESSAGES = {
    "<|channel|>analysis": "<|end|>",  # gpt-oss
    "to=self<|message|>": "<|eom|>",  # Muse
    "<|content_thinking|>": "<|end_message|>",  # Inkling
}
MESSAGE_STARTS = ("<|message|>", "<|content_text|>", "<|content_invoke_tool_json|>", "<|START_RESPONSE|>")
MESSAGE_ENDS = (*THINKING_MESSAGES.values(), "<|start|>", "<|message_model|>", "<|return|>", "<|END_RESPONSE|>")

_CLOSINGS = BLOCKS | THINKING_MESSAGES
_ANY = "|".join(map(re.escape, (*_CLOSINGS, *_CLOSINGS.values(), *MESSAGE_STARTS)))
# A marker that stands alone in quotes, as in `text.split("</think>")`, is only mentioned.
_MARKER = re.compile(rf"""(?<=[\s=(])(["'`])(?:{_ANY})\1|(?P<marker>{_ANY})""")
_MESSAGE_END = re.compile("|".join(map(re.escape, MESSAGE_ENDS)))


def final_answer(reply: str) -> str:
    """What follows the reply's last thinking. A reply that ends while it is thinking has no answer, and gives ""."""
    opening, start = _scan(reply)
    answer = "" if opening else _MESSAGE_END.split(reply[start:], maxsplit=1)[0]
    return answer.lstrip() if start else answer


def unclosed_opening(text: str) -> str:
    """The marker of a block of thinking that the text opens and does not close, or nothing."""
    return _scan(text)[0]


def _scan(text: str) -> tuple[str, int]:
    """The opening that is still unclosed at the end of the text, and where the latest answer starts."""
    opening, start = "", 0
    for found in _MARKER.finditer(text):
        marker = found["marker"]
        if opening:
            if marker == _CLOSINGS[opening]:
                opening, start = "", found.end()
        elif marker in _CLOSINGS:
            opening = marker
        elif marker in BLOCKS.values() or marker in MESSAGE_STARTS:
            start = found.end()
    return opening, start
