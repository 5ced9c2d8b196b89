"""What a problem is, and what several of them share. The README describes a problem's file."""

import dis
import inspect
import pickle
import runpy
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from esopt import EsoptError

FOLDER = Path(__file__).with_name("problems")
BUILT_IN = ("tsp", "kp", "asp", "aco_tsp", "aco_cvrp", "aco_bpp")


@dataclass(frozen=True)
class DesignProblem:
    path: Path
    SIGNATURE: str
    DESCRIPTION: str
    instances: Callable[[str], Sequence[Any]]  # of "train", or of one of TESTS
    play: Callable[[Callable[..., Any], Any], Any]  # in the sandbox: (the function, an instance) -> an array
    cost: Callable[[Any, np.ndarray, int], float]  # outside: (the instance, that array, a seed); ValueError if illegal
    TESTS: Sequence[str] = ()
    SECONDS: float = 30  # of CPU time, for the whole training set

    def __post_init__(self) -> None:
        """These mistakes would otherwise spend a whole search, or make every program of it invalid."""
        if not self.function.isidentifier():
            raise EsoptError(f'{self.path}: SIGNATURE must look like "name(first, second)", with no "def".')
        if isinstance(self.TESTS, str):
            raise EsoptError(f'{self.path}: TESTS must be a list of names, such as ["{self.TESTS}"].')
        used = {step.argval for step in dis.get_instructions(self.play) if step.opname == "LOAD_GLOBAL"}
        if outside := (used & self.play.__globals__.keys()) - {"np", "play"}:
            raise EsoptError(f"{self.path}: the sandbox gets only `play`, so define or import {min(outside)} in it.")

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def function(self) -> str:
        return self.SIGNATURE.partition("(")[0]

    def fingerprint(self) -> str:
        """Of its code and its training set."""
        return blake2b(self.path.read_bytes() + pickled(self.instances("train")), digest_size=8).hexdigest()

    def play_source(self) -> str:
        """All that the sandbox gets of the problem's file. Annotations are left unevaluated."""
        return f"from __future__ import annotations\nimport numpy as np\n{inspect.getsource(self.play)}"


def load_problem(name: str) -> DesignProblem:
    """By its name in `problems/`, or by the path of a file, which is the user's own and runs with their rights."""
    path = Path(name).expanduser().absolute() if name.endswith(".py") else FOLDER / f"{name}.py"
    if not path.is_file():
        raise EsoptError(f"There is no problem {name}. Give one of {', '.join(BUILT_IN)}, or the path of a .py file.")
    defined: dict[str, Any] = runpy.run_path(str(path)) | {"path": path}
    if lacking := [part.name for part in fields(DesignProblem) if part.default is MISSING and part.name not in defined]:
        raise EsoptError(f"{path} is not a problem: it does not define {', '.join(lacking)}.")
    return DesignProblem(**{part.name: defined[part.name] for part in fields(DesignProblem) if part.name in defined})


def pickled(data: Any) -> bytes:
    try:
        return pickle.dumps(data, protocol=4)  # stored searches hold a hash of these bytes
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise EsoptError(f"An instance may hold only numbers, text, arrays and containers of them: {error}") from error


def draw_points(seed: int, sets: dict[str, tuple[int, int]], name: str) -> np.ndarray:
    """[count, n, 2]. The published sets come from one stream, so all those before `name` must be drawn too."""
    stream = np.random.RandomState(seed)
    return next(points for key, shape in sets.items() for points in [stream.rand(*shape, 2)] if key == name)


def distances(points: np.ndarray, diagonal: float) -> np.ndarray:
    return np.linalg.norm(points[:, None] - points, axis=-1) + diagonal * np.eye(len(points))


def shaped(answer: np.ndarray, *shape: int) -> np.ndarray:
    if answer.shape != shape:
        raise ValueError(f"the result has shape {answer.shape}, not {shape}")
    return answer


def finite(answer: np.ndarray) -> np.ndarray:
    if not np.isfinite(answer).all():
        raise ValueError("the result is not finite: it holds NaN, None or infinity")
    return answer


def edge_appeal(answer: np.ndarray, n: int) -> np.ndarray:
    """The floor leaves an ant some way on, and the ceiling keeps its sums finite."""
    return finite(shaped(answer, n, n)).clip(1e-9, 1e200)
