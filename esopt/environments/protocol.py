"""Gymnasium's protocol over text: calling an environment, and checking what it returns."""

import contextlib
import importlib
import json
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from esopt.errors import EsoptError

Factory = Callable[[], Any]  # makes one environment, and can be pickled
Observation = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Transition:
    observation: Observation
    suffix: str = ""  # shown after this turn's observation only
    tools: list[Any] | None = None
    max_tokens: int | None = None  # of the next reply
    reward: float = 0.0
    done: bool = False
    success: float | None = None


@dataclass(frozen=True)
class Fault:
    """`machinery` is never the reply's doing, and `protocol` is a mistake in the environment that ends the run."""

    kind: Literal["exception", "timeout", "machinery", "protocol"]
    detail: str


class StepTimeout(BaseException):
    """Not an Exception, so that an environment's own `except Exception` does not swallow it."""


class _BadReward(Exception):
    pass


class Instance:
    """One episode's environment. Its methods return faults instead of raising."""

    def __init__(self, factory: Factory) -> None:
        self._factory = factory
        self._environment: Any = None

    def reset(self, seed: int) -> Transition | Fault:
        try:
            self._environment = self._factory()
            if not all(callable(getattr(self._environment, method, None)) for method in ("reset", "step")):
                raise EsoptError("An environment needs the methods reset(seed=...) and step(reply).")
            observation, info = _unpack(self._environment.reset(seed=seed), "reset", "observation, info")
            return Transition(*_prompt_parts(observation, info))
        except (Exception, SystemExit, StepTimeout) as error:
            return _fault(error)

    def step(self, reply: str) -> Transition | Fault:
        try:
            fields = "observation, reward, terminated, truncated, info"
            observation, reward, terminated, truncated, info = _unpack(self._environment.step(reply), "step", fields)
            done = bool(terminated or truncated)
            success = None if info.get("success") is None else _finite(info["success"], 'info["success"]')
            if done and not isinstance(observation, str):
                observation = ""  # nobody answers the last observation, so anything goes
            return Transition(*_prompt_parts(observation, info), _finite(reward, "The reward"), done, success)
        except (Exception, SystemExit, StepTimeout) as error:
            return _fault(error)

    def close(self) -> None:
        with contextlib.suppress(Exception, StepTimeout):  # the episode is scored already
            getattr(self._environment, "close", bool)()


def _unpack(result: Any, method: str, fields: str) -> tuple[Any, ...]:
    if not (isinstance(result, tuple | list) and len(result) == fields.count(",") + 1):
        raise EsoptError(f"{method}() must return ({fields}), but returned {result!r:.200}.")
    if not isinstance(result[-1], Mapping):
        raise EsoptError(f"The info from {method}() must be a dict, not {result[-1]!r:.200}.")
    return tuple(result)


def _prompt_parts(observation: Any, info: Mapping[str, Any]) -> tuple[Observation, str, list[Any] | None, int | None]:
    is_chat = isinstance(observation, list) and all(isinstance(m, dict) and "role" in m for m in observation)
    if not (isinstance(observation, str) or (is_chat and observation)):
        raise EsoptError(f"An observation must be a string or a list of chat messages, not {observation!r:.200}.")
    if not ((limit := info.get("max_tokens")) is None or (isinstance(limit, Integral) and int(limit) > 0)):
        raise EsoptError(f'info["max_tokens"] must be a whole number above 0, not {limit!r:.200}.')
    try:  # a copy, since an environment may go on to edit its own list, and plain data, since it changes process
        copied = json.dumps([observation, str(info.get("suffix") or ""), info.get("tools")], ensure_ascii=False)
    except TypeError as error:
        raise EsoptError(f'Chat messages and info["tools"] must be plain JSON data: {error}') from error
    observation, suffix, tools = json.loads(copied.encode(errors="replace"))  # tokenizers refuse lone surrogates
    return observation, suffix, tools, None if limit is None else int(limit)


def _finite(value: Any, what: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(value):
            return float(value)
    raise _BadReward(f"{what} must be a finite number, but was {value!r:.200}.")


def _fault(error: BaseException) -> Fault:
    if isinstance(error, EsoptError | _BadReward):
        return Fault("protocol" if isinstance(error, EsoptError) else "machinery", str(error))
    detail = describe(error)
    cause: BaseException | None = error
    while cause is not None:  # HTTP clients wrap these in classes of their own
        if isinstance(cause, ConnectionError | TimeoutError):
            return Fault("machinery", detail)
        cause = cause.__context__
    return Fault("timeout" if isinstance(error, StepTimeout) else "exception", detail)


def describe(error: BaseException) -> str:
    """The exception, with the frames of the user's own code."""
    ours = (f"{Path(__file__).parents[1]}/", f"{Path(importlib.__file__).parent}/", "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return "".join(traceback.format_list(frames[-8:]) + traceback.format_exception_only(error)).rstrip()[-4000:]


def import_named(name: str, key: str) -> Any:
    """The callable that `module:attribute` or `path/file.py:attribute` names. `key` is the setting that holds it."""
    location, _, attribute = name.rpartition(":")
    if not (location and attribute):
        raise EsoptError(f"{key} must look like my_module:name or path/my_file.py:name, not {name!r}.")
    if location.endswith(".py"):
        if not (file := Path(location)).is_file():
            raise EsoptError(f"{key}: there is no file {location}.")
        location = file.stem
        if str(file.parent) not in sys.path:
            sys.path.insert(0, str(file.parent))
    try:
        module = importlib.import_module(location)
    except Exception as error:
        raise EsoptError(f"{key}: cannot import {location}.\n{describe(error)}") from error
    if not callable(found := getattr(module, attribute, None)):
        raise EsoptError(f"{key}: {getattr(module, '__file__', location)} has no class or function {attribute}.")
    return found
