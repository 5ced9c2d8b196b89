"""What a run writes for people: sample episodes, the learning curve, the dashboards and the closing summary."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from esopt.config import Config
from esopt.engines.chat import Chat
from esopt.runs.directory import RunDirectory
from esopt.runs.history import Snapshot
from esopt.tasks.episode import Episode
from esopt.training.dashboards import Dashboards, Metrics
from esopt.training.evaluation import Evaluations, Score
from esopt.training.transcripts import transcripts


@dataclass(frozen=True)
class Summary:
    run_dir: Path
    before: Score
    after: Score
    seconds: float  # in generations, without evaluation
    failed_episodes: int
    early_stop: str | None = None  # why it ended before the generations that were planned

    def __str__(self) -> str:
        failed = f" {self.failed_episodes} episodes failed; train.csv has the reasons." if self.failed_episodes else ""
        generations = f"{self.after.generation} generation{'s' * (self.after.generation != 1)}"
        stopped = f" It stopped early, because {self.early_stop}." if self.early_stop else ""
        drift = self.after.drift
        drifted = (
            "" if drift is None else f"  drift   {drift:.3g} nats a token from the base model, on unrelated text\n"
        )
        return (
            f"Trained {generations} in {timedelta(seconds=round(self.seconds))}.{stopped}{failed}\n"
            f"  before  {self.before}\n"
            f"  after   {self.after}\n{drifted}"
            f"  run     {self.run_dir} (see learning_curve.png)"
        )


class Reporter:
    def __init__(self, run: RunDirectory, config: Config, evaluations: Evaluations) -> None:
        self.run, self.config, self.evaluations = run, config.log, evaluations
        self._dashboards = Dashboards(run.path, config)

    def generation(self, episodes: Sequence[Episode], chat: Chat) -> None:
        """Report the history's latest generation."""
        self._write_train_table()
        self._write_episodes(f"train-{len(self.run.history):04}", episodes, chat)

    def evaluation(self, split: str, generation: int, episodes: Sequence[Episode], chat: Chat) -> None:
        self._write_episodes(f"{split}-{generation:04}", episodes, chat)

    def show_progress(self) -> None:
        """Update the dashboards and the curve, once the history's latest generation has any scores that are due."""
        latest = len(self.run.history)
        self._dashboards.publish(latest + 1, self._metrics)
        if latest and latest in self.evaluations.board.scores:
            self._draw_curve()

    def finish(self) -> Summary:
        self._write_train_table()
        self.show_progress()
        scores, stats = self.evaluations.board.scores, [record.stats for record in self.run.history.records]
        seconds, failed = (sum(row[column] for row in stats) for column in ("seconds", "failed_episodes"))
        return Summary(self.run.path, scores[0], scores[len(stats)], seconds, failed, self.evaluations.early_stop)

    def close(self) -> None:
        self._dashboards.close()

    def _write_train_table(self) -> None:
        self.run.write_table("train.csv", [{"generation": r.generation} | r.stats for r in self.run.history.records])

    def _write_episodes(self, name: str, episodes: Sequence[Episode], chat: Chat) -> None:
        """A sample runs evenly from the best episode to the worst."""
        count, whole = min(self.config.episodes, len(episodes)), self.config.episodes < 0
        if not whole:
            ranked = sorted(episodes, key=lambda episode: (-episode.reward, bool(episode.error)))
            episodes = [ranked[index * (len(ranked) - 1) // max(count - 1, 1)] for index in range(count)]
        if episodes:
            self.run.write(f"episodes/{name}.yaml", transcripts(episodes, chat, whole).encode())

    def _metrics(self, generation: int) -> Metrics:
        """The numbers in that generation's rows of the run's tables."""
        rows = {"train": self.run.history.records[generation - 1].stats} if generation else {}
        rows |= {b.split: b.scores[generation].as_row() for b in self.evaluations.boards if generation in b.scores}
        return {
            f"{table}/{name}": float(value)
            for table, row in rows.items()
            for name, value in row.items()
            if isinstance(value, int | float) and name != "generation"
        }

    def _draw_curve(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        records, boards = self.run.history.records, self.evaluations.boards
        who = "samples" if isinstance(records[0], Snapshot) else "members"
        has_success = any(score.success is not None for score in self.evaluations.board.scores.values())
        metrics = ["reward", "success"] if has_success else ["reward"]
        figure = Figure(figsize=(5 * len(metrics), 3.6), layout="constrained")
        for axes, metric in zip(figure.subplots(ncols=len(metrics), squeeze=False)[0], metrics, strict=True):
            members: list[Any] = [record.stats[f"{metric}_mean"] for record in records]
            axes.plot([record.generation for record in records], members, ".-", label=f"{who}, on training problems")
            for board in reversed(boards):
                held_out = [getattr(score, metric) for _, score in sorted(board.scores.items())]
                axes.plot(sorted(board.scores), held_out, "o--", label=f"the model, on {board.split} problems")
            axes.set(xlabel="generation", ylabel=metric)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
        figure.axes[0].legend()
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=120)
        self.run.write("learning_curve.png", picture.getvalue())
