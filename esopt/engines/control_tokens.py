"""Keeps text that quotes a control token, such as <|im_end|>, from becoming that token.

A quoted token gets a SEAM after its first character. No template recognises it then, and the text on either side of
the seam is tokenised apart.
"""

import re
from collections.abc import Iterable

SEAM = "\ufdd0"  # a noncharacter, which Unicode sets aside for such uses
ESCAPED_SEAM = r"\ufdd0"  # as a template writes it that prints JSON or Python literals
SEAMS = re.compile(f"{SEAM}|{re.escape(ESCAPED_SEAM)}")
_NO_CHARACTERS = re.compile(f"[{SEAM}\ud800-\udfff]")  # tokenizers refuse half of a surrogate pair


class Quoter:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(tokens)
        rests: dict[str, list[str]] = {}
        for token in sorted({*self.tokens, ESCAPED_SEAM}):
            if len(token) > 1:
                rests.setdefault(token[0], []).append(re.escape(token[1:]))
        # Only the first character is consumed, so a token that lies inside another is found too.
        self._starts = re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()))

    def __call__(self, text: str) -> str:
        text = text if text.isascii() else _NO_CHARACTERS.sub("\ufffd", text)
        return self._starts.sub(rf"\g<0>{SEAM}", text)
