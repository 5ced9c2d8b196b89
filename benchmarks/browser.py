"""python -m benchmarks.browser: seconds for a reset and a step on MiniWoB++, in our browser and in stock BrowserGym."""

import re
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import esopt
from experiments.webarena.browser import Chromium
from experiments.webarena.tasks import miniwob_task

TASK, SEEDS, STOCK_SEEDS = "login-user", range(12), range(3)

Played = tuple[str, float]  # the goal and the reward


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {"reset": [], "step": []}

    def __call__(self, kind: str, call: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = call()
        self.seconds[kind].append(time.perf_counter() - started)
        return result

    def report(self, name: str) -> None:
        first, *resets = self.seconds["reset"]
        figures = (first, median(resets), max(resets), median(self.seconds["step"]), max(self.seconds["step"]))
        print(f"{name:<36}" + "".join(f"{figure:12.2f}" for figure in figures), flush=True)


def ours(seeds: range, clock: Clock) -> list[Played]:
    """Through a worker process, as in training. A reset includes closing the tab before it."""
    config = esopt.CustomConfig(env="experiments.webarena.tasks:MiniWoB", args={"tasks": [TASK]}, processes=1)
    task, played = esopt.make_task(config), []
    with task.environments() as environments:
        for seed in seeds:
            session = environments.open(task.factory(esopt.Problem("eval", seed)), seed)
            state = clock("reset", lambda session=session: session.advance().result())  # type: ignore[misc]
            goal = state.observation[-1]["content"].splitlines()[0].removeprefix("Task: ")
            typed = [f'do(action="Type", element="{i}", argument={text})' for i, text in enumerate(_quoted(goal))]
            for reply in (*typed, 'do(action="Click", element="2")'):
                state = clock("step", session.advance(reply).result)
            environments.close(session)
            played.append((goal, state.reward))
    return played


def stock(seeds: range, clock: Clock, **options: Any) -> list[Played]:
    """BrowserGym's own environment, on the same Chromium."""
    import browsergym.core
    from browsergym.core.env import BrowserEnv

    chromium, launcher = Chromium.find(), browsergym.core._get_global_playwright().chromium
    launch = partial(type(launcher).launch, launcher, executable_path=chromium.program)
    # It has no setting that reaches both of the browsers that it starts.
    launcher.launch = lambda args, **more: launch(args=[*args, *chromium.flags], **more)
    environment, played = BrowserEnv(miniwob_task(TASK), **options), []
    for seed in seeds:
        goal = clock("reset", partial(environment.reset, seed=seed))[0]["goal"]
        user, secret, button = (
            environment.page.get_attribute(f"#{n}", "bid") for n in ("username", "password", "subbtn")
        )
        typed = [f"fill('{field}', {text})" for field, text in zip((user, secret), _quoted(goal), strict=True)]
        rewards = [clock("step", partial(environment.step, action))[1] for action in (*typed, f"click('{button}')")]
        played.append((goal, sum(rewards)))
    environment.close()
    return played


def _quoted(goal: str) -> list[str]:
    return re.findall(r'"[^"]*"', goal)


def main() -> None:
    print(f"{TASK:<36}" + "".join(f"{h:>12}" for h in ("first reset", "reset", "at most", "step", "at most")))
    expected = ours(SEEDS, clock := Clock())
    clock.report(f"ours, {len(SEEDS)} episodes")
    if not all(reward for _, reward in expected):
        raise SystemExit("The script lost an episode.")
    for name, options in {"stock": {}, "stock with no delays": {"slow_mo": 0, "pre_observation_delay": 0}}.items():
        if stock(STOCK_SEEDS, clock := Clock(), **options) != expected[: len(STOCK_SEEDS)]:
            raise SystemExit("Stock BrowserGym gave other goals or rewards.")
        clock.report(f"{name}, {len(STOCK_SEEDS)} episodes")


if __name__ == "__main__":
    main()
