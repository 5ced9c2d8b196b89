"""The work of a cell: a run's generations, and then the probes of its last model."""

import copy
import re
from pathlib import Path
from statistics import fmean

import esopt
from esopt import read_rows
from experiments.divergence import measure
from experiments.fair_evaluation import clues
from experiments.fair_evaluation.clues import Twisted
from experiments.fair_evaluation.forgetting import on_unrelated_text
from experiments.grid import Row
from experiments.training import train


def probes(horizon: int) -> dict[str, Twisted]:
    """For a model that was trained at this horizon. All but the first have places that training never names."""
    return {
        "seen_places": Twisted(clues.UntilMiss, horizon, places="train"),
        "new_places": Twisted(clues.UntilMiss, horizon),
        "new_forms": Twisted(clues.NewForms, horizon),
        "twice_as_long": Twisted(clues.UntilMiss, 2 * horizon),
        "four_times_as_long": Twisted(clues.UntilMiss, 4 * horizon),
        "remembered": Twisted(clues.Remembered, horizon + 1),
        "overwritten": Twisted(clues.Overwritten, horizon + 1),
        "overwritten_among_clues": Twisted(clues.OverwrittenAmongClues, horizon + 1),
        "order_before": Twisted(clues.OrderBefore, 1),
        "order_after": Twisted(clues.OrderAfter, 1),
    }


def probe(folder: Path, *arguments: str) -> list[Row]:
    """A row for each probe of a run's last generation, or of a plain model."""
    config, rows = esopt.configure(*arguments), []
    with esopt.playing(config, 0) as (rollout, policy):
        base, last = copy.deepcopy(policy.model), config.schedule.generations if config.run_dir else 0
        policy.advance(last)
        for name, task in probes(config.task.horizon).items():  # type: ignore[attr-defined]
            with task.environments() as environments:
                problems = task.held_out_problems(config.eval.split, config.eval.episodes)
                [episodes] = policy.rollout(task, environments, config.sampling).play([None], problems, config.seed)
            row: Row = {"generation": last, "probe": name, "success": fmean(bool(e.success) for e in episodes)}
            if issubclass(task.kind, clues.LastReply):
                row["lured"] = fmean(is_lured(task, episode) for episode in episodes)
            if name == "new_places":
                row["task_kl"] = measure(policy.model, base, episodes)["kl_exact"]
                row |= on_unrelated_text(policy.model, base, rollout.engine.chat.tokenizer)
            rows.append(row)
    return rows


def is_lured(task: Twisted, episode: esopt.Episode) -> bool:
    environment = task.factory(episode.problem)()
    environment.reset(episode.problem.seed)
    return environment.lure in re.findall(r"\w+", esopt.final_answer(episode.turns[-1].reply).lower())


def train_and_probe(folder: Path, *arguments: str) -> list[Row]:
    return train(folder, *arguments) + probe(folder, f"run_dir={folder}", "workers=1")  # which holds the model


def train_on_horizons(folder: Path, *arguments: str) -> list[Row]:
    """Also the turns that each generation gave to each horizon."""
    rows = train(folder, *arguments)
    for row, trained in zip(rows[1:], read_rows(folder / "train.csv"), strict=True):
        row |= {key: value for key, value in trained.items() if re.fullmatch(r"turns_\d+", key)}
    return rows
