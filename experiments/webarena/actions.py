"""The agent's actions, and how a reply names one."""

import ast
import re
import warnings
from dataclasses import dataclass

from esopt import final_answer

# What each `do` action needs besides its name.
NEEDS = {
    "Click": ("element",),
    "Hover": ("element",),
    "Type": ("element", "argument"),
    "Search": ("element", "argument"),
    "Select Dropdown Option": ("element", "argument"),
    "Scroll Up": (),
    "Scroll Down": (),
    "Press Enter": (),
}
# Comments and quotations are matched too, so that a call inside one is passed over.
_TOKEN = re.compile(
    r"""
    \b(?P<name>do|exit)\( (?: (?:"(?:\\.|[^"\\])*+" | '(?:\\.|[^'\\])*+' | [^()"'])*+ \) | (?P<cut_off>[^\n]*) )
    | (?:^[ \t]*\# | (?<!\w)\#(?!\d)) [^\n]*
    | (?<!\w) (?: "(?:\\.|[^"\\\n])*+" | '(?:\\.|[^'\\\n])*+' )
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True)
class Action:
    name: str  # a key of NEEDS, or "exit"
    element: int = -1
    argument: str = ""  # the text to type, the option to select, or the answer


def parse(reply: str) -> Action | None:
    """The call that the final answer ends on. Only literals are read: nothing in a reply is ever run."""
    calls = _last_calls(final_answer(reply))
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            call = ast.parse(calls.get("exit") or calls["do"], mode="eval").body
        assert isinstance(call, ast.Call)
        given = dict(zip(["message" if "exit" in calls else "action"], call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        # A lone surrogate could be sent neither to the browser nor to the judge.
        values = {key: str(ast.literal_eval(node)).encode(errors="replace").decode() for key, node in given.items()}
        if "exit" in calls:
            return Action("exit", argument=values["message"] if values else "")
        needed = {key: values[key] for key in NEEDS[values["action"]]}
        return Action(values["action"], int(needed.get("element", -1)), needed.get("argument", ""))
    except (KeyError, SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        return None


def _last_calls(answer: str) -> dict[str, str]:
    """The last `do` and `exit` among the calls that end the answer with no words between them.

    A call in the middle of a sentence counts only if none starts a line. One that is cut off withdraws all before it.
    """
    calls = [token for token in _TOKEN.finditer(answer) if token["name"]]
    if calls and calls[-1]["cut_off"] is not None:
        return {}
    starting = [c for c in calls if re.fullmatch(r"(?i)\W*(?:action\W*)?", answer[: c.start()].rpartition("\n")[2])]
    last: dict[str, str] = {}
    end = 0
    for call in starting or calls:
        if re.search(r"\w", answer[end : call.start()]):
            last.clear()
        last[call["name"]], end = call[0], call.end()
    return last
