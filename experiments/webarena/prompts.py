"""What the agent is shown: earlier rounds with their replies, and the current page only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

_FULL = """You carry out a task in a web browser. Each round you see the visible part of the page as simplified HTML. \
Whatever you can act on has an id, and a data-bbox with its left, top, width and height.

Reply with exactly one action, on one line. You may put a short comment line, starting with #, before it.

do(action="Click", element="ID")
do(action="Hover", element="ID")
do(action="Type", element="ID", argument="TEXT") replaces the text of a field.
do(action="Search", element="ID", argument="TEXT") does the same, then presses Enter.
do(action="Select Dropdown Option", element="ID", argument="OPTION")
do(action="Scroll Up")
do(action="Scroll Down")
do(action="Press Enter")
exit(message="ANSWER") ends the task.

- Use only ids that are on the current page.
- There is no address bar. Move by the page's own links and controls.
- If an action changed nothing, do not repeat it.
- Exit as soon as the task is done or its answer shows. Give just the answer, or N/A if the task cannot be done.

Two replies in the right form:

# The search field is at the top.
do(action="Search", element="4", argument="garden hose")

# The cheapest one is listed first.
exit(message="$12.49")"""
_OMITTED = "(page omitted)"


@dataclass(frozen=True)
class Prompt:
    instructions: str
    boxes: bool = True  # show each element's data-bbox
    example: tuple[Message, ...] = ()

    def messages(self, goal: str, replies: Sequence[str], page: str) -> list[Message]:
        return [{"role": "system", "content": self.instructions}, *self.example, *_rounds(goal, replies, page)]


def _rounds(goal: str, replies: Sequence[str], page: str) -> list[Message]:
    messages: list[Message] = []
    for number, shown in enumerate([*[_OMITTED] * len(replies), page]):
        heading = f"Round {number}" if number else f"Task: {goal}\nRound 0"
        messages.append({"role": "user", "content": f"{heading}\n{shown}"})
        messages += [{"role": "assistant", "content": reply} for reply in replies[number : number + 1]]
    return messages


_FORM = '<input id="0" type="text"{}> <button id="1">Submit</button>'
_WORKED_EPISODE = (
    *_rounds('Enter "Lisbon" into the text field and press Submit.', [], _FORM.format("")),
    {"role": "assistant", "content": 'do(action="Type", element="0", argument="Lisbon")'},
    {"role": "user", "content": "Round 1\n" + _FORM.format(' value="Lisbon"')},
    {"role": "assistant", "content": 'do(action="Click", element="1")'},
)
# `brief` is the easy variant's: a small model follows a worked episode better than a list of rules.
PROMPTS = {"full": Prompt(_FULL), "brief": Prompt("Use the browser.", boxes=False, example=_WORKED_EPISODE)}
