"""What a run started from, and what it therefore refuses to go on with."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Origin:
    """What a run started from. The first line holds it, and a later line does if more has become known."""

    model: dict[str, Any]  # name, revision, dtype, the weights' fingerprint, and hashes of the other `files`
    task: dict[str, Any]  # hashes of its code, its data and some problems
    decay_generations: int  # the length of the sigma schedule, which extending the run does not change
    settings: dict[str, Any] = field(default_factory=dict)  # those that may not change, by key
    hook: str | None = None  # a hash of its code
    method: str | None = None  # a hash of the user's own parts of the method, such as a strategy

    def completed_by(self, now: "Origin") -> "Origin":
        """With what `now` knows and this does not, as when this is of an earlier format."""
        model = now.model | self.model | {"files": now.model["files"] | self.model.get("files", {})}
        model |= {"stamp": now.model["stamp"]} if "stamp" in now.model else {}  # the same weights, in files of today
        known: dict[str, Any] = {"decay_generations": self.decay_generations, "hook": self.hook or now.hook}
        return replace(now, model=model, task=now.task | self.task, **known)

    def task_change(self, now: dict[str, Any]) -> str | None:
        code = "environment or reward code"
        for part, name in (("data", "training data"), ("code", code), ("sources", code)):
            if self.task.get(part, now[part]) != now[part]:
                return f"its {name} has changed"
        if any(a and b and a != b for a, b in zip(self.task["problems"], now["problems"], strict=False)):
            return "the same seeds now give other training problems"
        return None

    def model_change(self, now: dict[str, Any]) -> str | None:
        if self.model["fingerprint"] != now["fingerprint"]:
            return "weights differ"
        was = self.model.get("files", {})
        return next((f"{part} differs" for part, found in now["files"].items() if was.get(part, found) != found), None)
