"""Finds the answer in a reply, and takes off what is only decoration."""

import re
import unicodedata

from esopt import final_answer

MAX_ANSWER = 2000  # characters. Nothing longer is an answer, and the patterns below need not be fast on it.

_MARKER = r"(?:final[ _])?answer[*_ \t}]{0,8}[:\uff1a](?:[*_]{1,3}(?!\S))?"
_ANSWER_LINE = re.compile(rf"^(?:[^\w\n]|_|\\text\w*){{0,16}}{_MARKER}", re.IGNORECASE | re.MULTILINE)
_LEADING_MARKERS = re.compile(rf"^(?:(?:[\s*_]|\\text\w*\{{){{0,8}}{_MARKER}(?:\s*\}})?)+", re.IGNORECASE)
_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]")
_BOX_BEGUN = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|\Z)")
_DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|`|\\displaystyle|\\(?:left|right)(?![a-z])")
_SPACING = re.compile(r"(?<!\\)\\[,;:! ]|\\q?quad|~")
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|underline)\s*\{([^{}]*)\}")
_OR = r"(?:(?:or|maybe|perhaps|possibly)\b\s*)+"
# Words that change the number before them, and so are no unit.
_MEANINGFUL = r"or|not|maybe|pi|plus|minus|times|over|squared|cubed|factorial|halves|hundred\w*|thousand\w*|\w+illion"
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "\u2044": "/", "π": r"\pi "}
    | {"∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "²": "^2", "³": "^3", "°": "", "。": "."}
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
)


def answer_line(reply: str) -> str | None:
    """What follows the last `Final answer:` or `Answer:` that starts a line. Under a bare heading, the next line."""
    rest = _after_marker(final_answer(reply))
    return None if rest is None else next(filter(_has_content, rest.splitlines()), "").strip()


def math_answer(reply: str) -> str | None:
    """The last box or the last answer line, whichever comes later. If that box is cut off, there is no answer."""
    rest = _after_marker(text := final_answer(reply))
    boxes = _boxes(last := text if rest is None else rest)
    if _BOX_BEGUN.search(last, boxes[-1][2] if boxes else 0):
        return None
    answer = _boxed(last) if boxes else answer_line(text)
    return answer if answer and len(answer) <= MAX_ANSWER else None


def plain(answer: str) -> str:
    """Bare LaTeX: without delimiters, styles, lead-in words, units or digit grouping."""
    while boxes := _boxes(answer):
        start, inside, end = boxes[-1]
        answer = answer[:start] + answer[inside : end - 1] + answer[end:]
    text = unicodedata.normalize("NFKC", answer.translate(_SYMBOLS))
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))", "", text)
    text = _STYLED.sub(r" \1 ", _SPACING.sub(" ", _DELIMITERS.sub(" ", text)))
    text = re.sub(r"(?<=[\d)]) ?\*\* ?(-?\d+|\([^()]*\))", r"^{\1}", text)  # Python's power, not Markdown's bold
    text = _LEADING_MARKERS.sub("", " ".join(text.split()))
    text = re.sub(r"\^\s?(?:\\circ|\{\s?\\circ\s?\})|\\degree|[\u2600-\u27bf\ufe0f€£]", "", text)
    text = text.lstrip("*_ ").rstrip("*_. ")
    text = re.sub(r"^(?:[A-Za-z,' ]+ )?(?:is|are|equals|be)\b:?[* ]+", "", text)
    text = re.sub(rf"\*?\*? \((?![^()]*\b{_OR})[A-Za-z]{{2,}}(?: .*)?\)$", "", text)  # a remark in brackets
    unit = rf"(?:[ /]+(?!(?:{_MEANINGFUL})\b)(?:[A-Za-z]{{2,}}|[mgsL])\b(?: ?\^\{{?[23]\}}?)?)+$"
    text = re.sub(rf"(?:(?<=[\d}})])|(?<=\\pi))\*?\*?(?= ){unit}", "", text)
    text = re.sub(r"√\s?(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\A-Za-z])pi\b", r"\\pi", text)
    text = re.sub(r"\^(-?\d+)", r"^{\1}", text)
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        return text.replace(" ", "")
    if not re.search(r"[(\[]|\\\{", text):  # in brackets, (1,234) is a pair
        text = re.sub(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda found: found[0].replace(",", ""), text)
    return re.sub(" +", ",", text) if re.fullmatch(r"[\d ]+", text) else text  # `3 4` is a list, not 12 or 34


def _after_marker(text: str) -> str | None:
    markers = list(_ANSWER_LINE.finditer(text))
    return _LEADING_MARKERS.sub("", text[markers[-1].end() :]).lstrip("} \t") if markers else None


def _has_content(line: str) -> bool:
    return any(character.isalnum() or character in "∞½¼¾" for character in line)


def _boxes(text: str) -> list[tuple[int, int, int]]:
    """Where each outermost box starts, where its content starts, and where it ends."""
    boxes: list[tuple[int, int, int]] = []
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token[0] == "{" or len(token[0]) > 2:
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())[0] != "{":
            while boxes and boxes[-1][0] > opening.start():
                boxes.pop()
            boxes.append((opening.start(), opening.end(), token.end()))
    return boxes


def _boxed(text: str) -> str:
    """The last box. Whatever is offered beside it comes along as a list, so that a hedge cannot pass for one answer."""

    def bare(start: int, end: int) -> str:
        return _SPACING.sub(" ", _DELIMITERS.sub("", _STYLED.sub(r" \1 ", text[max(start, 0) : end]))).strip("* \n")

    boxes = _boxes(text)[-100:]
    start, inside, end = boxes.pop()
    items = [text[inside : end - 1]]
    while boxes and start - boxes[-1][2] < 40 and re.fullmatch(rf"[,;(\s]*(?:and|{_OR})?", bare(boxes[-1][2], start)):
        if "\n" in text[boxes[-1][2] : start] and not bare(boxes[-1][2], start):
            break  # a box on a line of its own replaces the one above it
        start, inside, earlier_end = boxes.pop()
        items.insert(0, text[inside : earlier_end - 1])
    before = re.search(rf"(\d+)[,\s]+{_OR}$", bare(start - 40, start))
    after = re.match(rf"[,(\s]*{_OR}(-?\d+|\\\w+)", bare(end, end + 40))
    return ", ".join(dict.fromkeys([*items, *(other[1] for other in (before, after) if other)]))
