"""python -m benchmarks.sandbox: the time that the sandbox adds to a call, alone and among many, and its other costs."""

import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat
from statistics import median, quantiles

import psutil

from esopt import Sandbox

CALLS = 300
EPISODES = 128


def report(name: str, calls: Sequence[Callable[[], object]]) -> None:
    milliseconds = []
    for call in calls:
        started = time.perf_counter()
        call()
        milliseconds.append(1000 * (time.perf_counter() - started))
    print(f"{name:<44}{median(milliseconds):8.2f}{quantiles(milliseconds, n=20)[-1]:8.2f}")


def main() -> None:
    print(f"{'ms':<44}{'median':>8}{'95%':>8}")
    report(
        "bash -c true, with no sandbox", [partial(subprocess.run, ["bash", "-c", "true"], capture_output=True)] * CALLS
    )
    with Sandbox() as box:
        report("run('true')", [partial(box.run, "true")] * CALLS)
        with box.start("cat") as echo:
            report("ask(), of a started process", [partial(echo.ask, "line")] * CALLS)
    boxes: list[Sandbox] = []
    report("Sandbox()", [lambda: boxes.append(Sandbox())] * EPISODES)
    report(f"run('true'), among {EPISODES} sandboxes", [partial(box.run, "true") for box in boxes] * 3)
    with ThreadPoolExecutor(EPISODES) as threads:
        report(
            f"run('true'), in all {EPISODES} at once",
            [lambda: list(threads.map(Sandbox.run, boxes, repeat("true")))] * 20,
        )
    held = sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))
    report("close()", [box.close for box in boxes])
    print(f"An idle sandbox's processes hold {held / EPISODES / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
