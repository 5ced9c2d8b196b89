"""What a run writes for people: sample episodes, the learning curve, TensorBoard and the closing summary."""

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from esopt.config import LogConfig
from esopt.errors import EsoptError
from esopt.runs.directory import RunDirectory
from esopt.runs.history import Snapshot
from esopt.tasks.episode import Episode
from esopt.training.evaluation import Score

SAMPLE_TURNS, SAMPLE_CHARACTERS = 20, 2000  # of an episode, and of one text in it


@dataclass(frozen=True)
class Summary:
    run_dir: Path
    before: Score
    after: Score
    seconds: float  # in generations, without evaluation
    failed_episodes: int

    def __str__(self) -> str:
        failed = f" {self.failed_episodes} episodes failed; train.csv has the reasons." if self.failed_episodes else ""
        generations = f"{self.after.generation} generation{'s' * (self.after.generation != 1)}"
        drift = self.after.drift
        drifted = (
            "" if drift is None else f"  drift   {drift:.3g} nats a token from the base model, on unrelated text\n"
        )
        return (
            f"Trained {generations} in {timedelta(seconds=round(self.seconds))}.{failed}\n"
            f"  before  {self.before}\n"
            f"  after   {self.after}\n{drifted}"
            f"  run     {self.run_dir} (see learning_curve.png)"
        )


class Reporter:
    def __init__(self, run: RunDirectory, config: LogConfig) -> None:
        if config.tensorboard and not find_spec("tensorboard"):
            raise EsoptError("log.tensorboard=true needs TensorBoard: pip install tensorboard")
        self.run, self.config = run, config
        self._board: Any = None

    def generation(self, episodes: Sequence[Episode]) -> None:
        """Report the history's latest generation."""
        record = self.run.history.records[-1]
        self._write_train_table()
        self._write_episodes(f"train-{record.generation:04}", episodes)
        self._log("train", record.generation, record.stats)

    def evaluation(self, split: str, score: Score, episodes: Sequence[Episode]) -> None:
        self._write_episodes(f"{split}-{score.generation:04}", episodes)
        self._log(split, score.generation, asdict(score))

    def finish(self, split: str, scores: dict[int, Score]) -> Summary:
        self._write_train_table()
        self._draw_curve(split, [score for _, score in sorted(scores.items())])
        if self._board:
            self._board.close()
        stats = [record.stats for record in self.run.history.records]
        seconds, failed = (sum(row[column] for row in stats) for column in ("seconds", "failed_episodes"))
        return Summary(self.run.path, scores[0], scores[len(stats)], seconds, failed)

    def _write_train_table(self) -> None:
        self.run.write_table("train.csv", [{"generation": r.generation} | r.stats for r in self.run.history.records])

    def _write_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        """A sample runs evenly from the best episode to the worst."""
        count, whole = min(self.config.episodes, len(episodes)), self.config.episodes < 0
        if not whole:
            ranked = sorted(episodes, key=lambda episode: (-episode.reward, bool(episode.error)))
            episodes = [ranked[index * (len(ranked) - 1) // max(count - 1, 1)] for index in range(count)]
        if episodes:
            transcripts = [_transcript(episode, whole) for episode in episodes]
            text = yaml.dump(transcripts, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
            self.run.write(f"episodes/{name}.yaml", text.encode())

    def _log(self, group: str, generation: int, values: dict[str, Any]) -> None:
        if not self.config.tensorboard:
            return
        from torch.utils.tensorboard import SummaryWriter

        self._board = self._board or SummaryWriter(str(self.run.path / "tensorboard"))
        for name, value in values.items():
            if value is not None and name != "generation":
                self._board.add_scalar(f"{group}/{name}", float(value), generation)
        self._board.flush()

    def _draw_curve(self, split: str, scores: list[Score]) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        records = self.run.history.records
        who = "samples" if isinstance(records[0], Snapshot) else "members"
        metrics = ["reward"] if all(score.success is None for score in scores) else ["reward", "success"]
        figure = Figure(figsize=(5 * len(metrics), 3.6), layout="constrained")
        for axes, metric in zip(figure.subplots(ncols=len(metrics), squeeze=False)[0], metrics, strict=True):
            members: list[Any] = [record.stats[f"{metric}_mean"] for record in records]
            axes.plot([record.generation for record in records], members, ".-", label=f"{who}, on training problems")
            held_out = [getattr(score, metric) for score in scores]
            axes.plot([score.generation for score in scores], held_out, "o--", label=f"the model, on {split} problems")
            axes.set(xlabel="generation", ylabel=metric)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
        figure.axes[0].legend()
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=120)
        self.run.write("learning_curve.png", picture.getvalue())


def _transcript(episode: Episode, whole: bool) -> dict[str, Any]:
    def abridged(value: Any) -> Any:
        if isinstance(value, list):
            return [{key: abridged(part) for key, part in message.items()} for message in value]
        if whole or not isinstance(value, str) or len(value) <= SAMPLE_CHARACTERS:
            return value
        half = SAMPLE_CHARACTERS // 2
        return f"{value[:half]}\n[{len(value) - 2 * half:,} characters left out]\n{value[-half:]}"

    turns = episode.turns if whole else episode.turns[:SAMPLE_TURNS]
    return {
        "member": episode.member,
        "problem": episode.problem.seed,
        "reward": episode.reward,
        "success": episode.success,
        "ending": str(episode.ending),
        **({"error": episode.error} if episode.error else {}),
        **({"skill": abridged(episode.skill)} if episode.skill else {}),
        **({"turns_left_out": len(episode.turns) - len(turns)} if len(turns) < len(episode.turns) else {}),
        "turns": [
            {"observation": abridged(t.observation), "reply": abridged(t.reply), "reward": t.reward} for t in turns
        ],
    }


class _Dumper(yaml.CSafeDumper):
    """Writes text of several lines as those lines."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)
