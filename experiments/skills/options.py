"""The command-line arguments that name an analyst or a judge."""

import json
from contextlib import suppress
from pathlib import Path

from esopt import EsoptError
from experiments.skills.models import Endpoint

ANALYST = ("analyst.url", "analyst.model", "analyst.key_variable", "analyst.options")
JUDGE = ("judge.url", "judge.model", "judge.key_variable")


def endpoint(given: dict[str, str], cache: Path) -> Endpoint | None:
    """None if no endpoint was asked for: the agent is then its own analyst."""
    if not any(given[key] for key in ANALYST):
        return None
    options = None
    with suppress(ValueError):
        options = json.loads(given["analyst.options"] or "{}")
    if not isinstance(options, dict):
        raise EsoptError("""analyst.options must be a JSON object, as in 'analyst.options={"temperature": 1}'.""")
    return Endpoint(given["analyst.url"], given["analyst.model"], cache, given["analyst.key_variable"], options)
