"""The agent's actions, and how a reply names one."""

import ast
import re
import warnings
from dataclasses import dataclass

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
_CALL = re.compile(r"""\b(do|exit)\((?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[^()"'])*+\)""", re.DOTALL)


@dataclass(frozen=True)
class Action:
    name: str  # a key of NEEDS, or "exit"
    element: int = -1
    argument: str = ""  # the text to type, the option to select, or the answer


def parse(reply: str) -> Action | None:
    """The last `exit(...)`, or else the last `do(...)`. Only literals are read: nothing in a reply is ever run."""
    calls = {match[1]: match[0] for match in _CALL.finditer(reply)}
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
