"""Success on held-out tasks, by site, with every episode accounted for."""

import json
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from statistics import fmean

import esopt
from esopt import write_whole
from experiments.grid import Row
from experiments.training import refuse_losses
from experiments.webarena.browser import BrowserLost, SiteDown
from experiments.webarena.judge import JudgeFailed
from experiments.webarena.tasks import WebTask

CAUSES = {"browser": BrowserLost, "site": SiteDown, "judge": JudgeFailed}
MOST_LOST = 0.05  # few, since a judge's outage takes out one kind of task


def score(rollout: esopt.Rollout, split: str, count: int | None, seed: int, folder: Path) -> list[Row]:
    """One pass with the rollout's skill, on restored sites. It is kept in `folder`, and not played twice."""
    graded_by = esopt.code_fingerprint(*rollout.task.code())
    path = folder / f"{split}-{seed}-{sha256((rollout.skill + graded_by).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        task = rollout.task
        assert isinstance(task, WebTask)
        task.restore()
        [episodes] = rollout.play([None], task.held_out_problems(split, count), seed)
        refuse_losses(episodes, MOST_LOST)
        sites = [task.site(episode.problem) for episode in episodes]
        groups = {name: [e for e, site in zip(episodes, sites, strict=True) if site == name] for name in sorted(sites)}
        rows = [{"site": name} | summary(group) for name, group in (groups | {"all": episodes}).items()]
        write_whole(path, json.dumps(rows))
    return json.loads(path.read_text())


def summary(episodes: Sequence[esopt.Episode]) -> Row:
    """The model's reply caused `failed` episodes, which score 0. `lost` ones met infrastructure errors."""
    kept = [episode for episode in episodes if episode.ending != "machinery"]
    lost = [_cause(episode.error) for episode in episodes if episode.ending == "machinery"]
    return {
        "success": fmean(episode.success or 0.0 for episode in kept) if kept else None,
        "turns": fmean(len(episode.turns) for episode in kept) if kept else None,
        "scored": len(kept),
        **{f"failed_{how}": sum(e.ending == how for e in kept) for how in ("timeout", "context", "exception")},
        **{f"lost_{cause}": lost.count(cause) for cause in (*CAUSES, "other")},
    }


def _cause(error: str) -> str:
    return next((cause for cause, kind in CAUSES.items() if f".{kind.__name__}: " in error), "other")
