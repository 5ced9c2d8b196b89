"""Environments as users write them, well and badly. They run in worker processes."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import psutil


class Letters:
    """Rewards replies that are made of letters."""

    def __init__(self, turns=2, bonus=0.0):
        self.turns, self.bonus = turns, bonus

    def reset(self, seed):
        self.seed, self.turn = seed, 0
        return f"Problem {seed}.", {}

    def step(self, reply):
        self.turn += 1
        share = sum(c.isascii() and c.isalpha() for c in reply.replace("<|im_start|>", "")) / 6  # a token a letter
        return (
            f"Turn {self.turn}.",
            share / self.turns + self.bonus,
            self.turn == self.turns,
            False,
            {"success": share > 0.5},
        )


class Faulty(Letters):
    """Misbehaves in its second step, on seeds divisible by `every`."""

    def __init__(self, how, every=2, once=False, bonus=0.0):
        super().__init__(bonus=bonus)
        self.how, self.every, self.once = how, every, once

    def step(self, reply):
        observation, reward, *rest = super().step(reply)
        marker = Path(f"failed-{self.seed}")
        if self.turn == 1 or self.seed % self.every or (self.once and marker.exists()):
            return observation, reward, *rest
        marker.touch()
        if self.how == "raise":
            raise ValueError("cannot parse that")
        if self.how == "offline":
            try:
                raise ConnectionRefusedError("the judge is down")
            except OSError as error:
                raise RuntimeError("no verdict") from error
        if self.how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "exit":
            sys.exit(3)
        if self.how in ("hang", "deaf"):
            child = subprocess.Popen(["sleep", "600"])
            Path(f"child-{child.pid}").touch()
            if self.how == "deaf":
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
            time.sleep(600)
        return observation, {"nan": float("nan"), "none": None}[self.how], *rest

    def close(self):
        Path(f"closed-{self.seed}").touch()


class Outage(Letters):
    """Its judge raises an ordinary exception while the file `outage` exists."""

    def step(self, reply):
        if Path("outage").exists():
            raise RuntimeError("HTTP 503")
        return super().step(reply)


class Overflowing(Letters):
    def step(self, reply):
        observation, *rest = super().step(reply)
        return observation * (1 if self.seed % 2 else 1000), *rest


class GlobalDice(Letters):
    """Seeds and draws from the global generators, as GEM's environments do."""

    def reset(self, seed):
        import numpy

        random.seed(seed)
        numpy.random.seed(seed)
        return super().reset(seed)[0], {"suffix": "Your move."}

    def step(self, reply):
        import numpy

        _, *rest = super().step(reply)
        return f"{random.random()} {numpy.random.random()}", *rest[:-1], {"suffix": "Again."}


class Waiting(Letters):
    """Problem 0 answers only after problem 1 has finished, which takes generation in the meantime."""

    def step(self, reply):
        while self.seed == 0 and not Path("finished").exists():
            time.sleep(0.01)
        result = super().step(reply)
        if result[2]:
            Path("finished").touch()
        return result


class Jittery(Letters):
    def step(self, reply):
        time.sleep(random.SystemRandom().random() / 100)
        return super().step(reply)


class Stalling(Letters):
    """Stops in training while the file `stall` exists and the run has two generations."""

    def step(self, reply):
        history = Path("run/history.jsonl")
        if Path("stall").exists() and history.exists() and len(history.read_text().splitlines()) == 2:
            self.stalled = True
            Path(f"stalled-{os.getpid()}").touch()
            time.sleep(600)
        return super().step(reply)

    def close(self):
        if hasattr(self, "stalled"):
            Path("closed").touch()


class Tools(Letters):
    def reset(self, seed):
        super().reset(seed)
        self.messages = [{"role": "user", "content": f"Add to {seed}."}]
        return self.messages, {"tools": [{"name": "calculator"}]}

    def step(self, reply):
        self.messages += [{"role": "assistant", "content": reply}, {"role": "tool", "content": "42"}]
        return self.messages, *super().step(reply)[1:]


class Unseeded(Letters):
    def reset(self, seed):
        super().reset(seed)
        return str(uuid.uuid4()), {}


class OneProblem(Letters):
    def reset(self, seed):
        super().reset(seed)
        return "Always this.", {}


class OldGym(Letters):
    def step(self, reply):
        return "observation", 0.0, True, {}


class NumberObservation(Letters):
    def reset(self, seed):
        return 7, {}


class BrokenReset(Letters):
    def reset(self, seed):
        return {}["level"]


def on_main_thread(reply, row):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # as math-verify's time limit does; only the main thread may
    return threading.current_thread() is threading.main_thread() and row["answer"] == "007"


class Fatal(Letters):
    """Kills the Ray worker whose id is the name of a file in `victims`, in mid-episode. It notes who plays."""

    def __init__(self, folder, pause=0.0):
        super().__init__()
        self.folder, self.pause = Path(folder), pause

    def step(self, reply):
        worker = os.getppid()
        with (self.folder / "players").open("a") as file:
            print(worker, file=file)
        for victim in (self.folder / "victims" / name for name in (str(worker), "all")):
            if victim.exists() and self.turn == 1 and psutil.Process(worker).name().startswith("ray::"):
                os.kill(worker, signal.SIGKILL)
        time.sleep(self.pause if (self.folder / f"slow-{worker}").exists() else 0)
        return super().step(reply)
