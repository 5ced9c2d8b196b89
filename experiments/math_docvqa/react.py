"""One ReAct episode: the model runs commands in a sandbox until it gives a final answer."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import json_repair

import esopt
from experiments.math_docvqa.answers import answer_line
from experiments.math_docvqa.grading import CORRECT

OBSERVATION = "Observation from bash:\n"
REFUSAL = "Observation: "  # heads what the loop itself says, when nothing was run
MAX_OUTPUT, MAX_SALVAGE = 6000, 50_000  # characters: of an observation, and of broken JSON that is worth repairing
_ACTION = re.compile(r"Action[*_]{0,2}[ \t]?:[\s*_`]{0,20}(?:json\s{0,20})?(?=\{)", re.IGNORECASE)
# A line up to its action's brace. `# Action:` with the brace on a later line is a heading.
_MENTION = re.compile(r"""[ \t]*#(?!#).*\Z|\W*+\w.*["'`]Action""", re.IGNORECASE)

Step = tuple[str, float, bool, bool, dict[str, Any]]


def action(command: str) -> str:
    return f"Action: {json.dumps({'name': 'bash', 'arguments': {'command': command}})}"


def parse_action(reply: str) -> dict[str, Any] | None:
    """The first JSON object after `Action:`. One that was cut off before its brace is not half run."""
    if not (text := _action_text(reply)):
        return None
    try:
        try:
            found = json.JSONDecoder(strict=False).raw_decode(text)[0]
        except ValueError:
            closed = re.match(r"""(?s).*["']\s*\}(?:\s*\})?""", text[:MAX_SALVAGE])
            found = json_repair.loads(closed[0]) if closed else None
    except (ValueError, RecursionError):
        return None
    found = found[0] if isinstance(found, list) and found else found
    return found if isinstance(found, dict) else None


def _action_text(reply: str) -> str:
    """The final answer from the brace of its first action on. An action in a comment or a quotation is not one."""
    text = esopt.final_answer(reply)
    for marker in _ACTION.finditer(text):
        if not _MENTION.match(text, text.rfind("\n", 0, marker.start()) + 1, marker.end()):
            return text[marker.end() :]
    return ""


@dataclass
class ReAct:
    opening: list[dict[str, str]]
    grade: Callable[[str], float]  # of the last reply
    turns: int
    timeout: float  # seconds for one command
    files: Mapping[str, bytes] = field(default_factory=dict)  # put into the working directory
    turn: int = 0
    sandbox: "esopt.Sandbox | None" = None  # opened by the first command, so it also says that one ran

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        return self.opening, {}

    def step(self, reply: str) -> Step:
        self.turn += 1
        acts = bool(_action_text(reply))  # even an action that is cut off withdraws an answer beside it
        answered = not acts and answer_line(reply) is not None
        if (answered and self.sandbox) or self.turn >= self.turns:
            score = self.grade(reply) if self.sandbox and not acts else 0.0
            return "", score, answered, not answered, {"success": score > CORRECT}
        return self._respond(parse_action(reply), answered), 0.0, False, False, {"success": False}

    def close(self) -> None:
        if self.sandbox:
            self.sandbox.close()

    def _respond(self, call: dict[str, Any] | None, answered: bool) -> str:
        if call is None:
            fault = "Run a command before you answer." if answered else "That held no action and no final answer."
        elif call.get("name") != "bash":
            fault = "The only tool is bash."
        else:
            command = arguments.get("command") if isinstance(arguments := call.get("arguments"), dict) else None
            if isinstance(command, str) and command.strip():
                return OBSERVATION + self._run(command)
            fault = "The command is missing."
        return f"{REFUSAL}{fault} An action is written:\n{action('...')}"

    def _run(self, command: str) -> str:
        if self.sandbox is None:
            self.sandbox = esopt.Sandbox(timeout=self.timeout, memory_mb=8192, output_bytes=2**20)
            for name, content in self.files.items():
                if self.sandbox.run(f"base64 -d > {name}", base64.b64encode(content).decode(), timeout=30).status:
                    raise TimeoutError(f"{name} could not be copied into the sandbox.")  # not the reply's doing
        outcome = self.sandbox.run(command)
        parts = [outcome.stdout.rstrip(), outcome.stderr.strip() and f"[stderr]\n{outcome.stderr.rstrip()}"]
        text, half = "\n".join(filter(None, parts)) or "[no output]", MAX_OUTPUT // 2
        if len(text) > MAX_OUTPUT:
            text = f"{text[:half]}\n[the middle is left out]\n{text[-half:]}"
        if outcome.limit:
            return f"{text}\n[stopped at the {outcome.limit} limit]"
        return f"{text}\n[exit code {outcome.status}]" if outcome.status else text
