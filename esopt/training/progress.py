"""The progress bar. It counts episodes, so it moves during a long generation."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from esopt.rollout import Rollout


@contextmanager
def episode_bar(rollout: Rollout, episodes: int) -> Iterator["tqdm[Any]"]:
    layout = "{desc}{percentage:3.0f}%|{bar:12}| {elapsed}, {remaining} left{postfix}"
    pause = 0.2 if sys.stderr.isatty() else 30  # a log file needs few updates
    with tqdm(total=episodes, bar_format=layout, smoothing=0, mininterval=pause, maxinterval=60, miniters=1) as bar:
        rollout.on_episode = lambda _: bar.update()
        yield bar


def show_generation(bar: "tqdm[Any]", stats: dict[str, Any], number: str) -> None:
    reward = "none" if stats["reward_mean"] is None else f"{stats['reward_mean']:.3f}"
    speed = (stats["prompt_tokens"] + stats["generated_tokens"]) / stats["seconds"]
    bar.set_description(f"generation {number}", refresh=False)
    bar.set_postfix_str(f"reward {reward}, {speed:,.0f} tokens/s")
