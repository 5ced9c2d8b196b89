"""Gymnasium's protocol over text: calling an environment, and checking what it returns."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from esopt.config import MAX_REWARD
from esopt.errors import EsoptError
from esopt.text.messages import check_messages
from esopt.usercode.importing import describe

Factory = Callable[[], Any]  # makes one environment, and can be pickled
Observation = str | list[dict[str, Any]]

MAX_CHARACTERS = 20_000_000  # of an observation. No context holds as much, so it is not even copied.


@dataclass(frozen=True)
class Transition:
    observation: Observation
    suffix: str = ""  # shown after this turn's observation only
    tools: list[Any] | None = None
    max_tokens: int | None = None  # of the next reply
    reward: float = 0.0
    done: bool = False
    success: float | None = None
    # The other numbers in `info`. They may differ when a step is retried, as a timing does.
    metrics: dict[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Fault:
    """`machinery` is an infrastructure error, and `protocol` is a mistake in the environment that ends the run."""

    kind: Literal["exception", "timeout", "context", "machinery", "protocol"]
    detail: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "detail", self.detail.encode(errors="backslashreplace").decode())  # lone surrogates


class StepTimeout(BaseException):
    """Not an Exception, so that an environment's own `except Exception` does not swallow it."""


class _Unusable(Exception):
    """Its argument is the fault."""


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
            return Transition(*_prompt_parts(observation, info), metrics=_metrics(info))
        except (Exception, SystemExit, StepTimeout) as error:
            return fault_of(error)

    def step(self, reply: str) -> Transition | Fault:
        try:
            if not getattr(type(self._environment), "reads_tokens", False):
                reply = str(reply)  # some libraries refuse a subclass, such as the one that carries the tokens
            fields = "observation, reward, terminated, truncated, info"
            observation, reward, terminated, truncated, info = _unpack(self._environment.step(reply), "step", fields)
            done, metrics = bool(terminated or truncated), _metrics(info)
            success = None if info.get("success") is None else _finite(info["success"], 'info["success"]')
            if done:  # nobody answers the last observation, so anything goes
                observation, info = observation[:100_000] if isinstance(observation, str) else "", {}
            return Transition(*_prompt_parts(observation, info), _finite(reward, "The reward"), done, success, metrics)
        except (Exception, SystemExit, StepTimeout) as error:
            return fault_of(error)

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
    if not (isinstance(observation, str | list) and observation != []):
        raise EsoptError(f"An observation must be a string or a list of chat messages, not {observation!r:.200}.")
    if (size := _characters([observation, info.get("suffix")])) > MAX_CHARACTERS:
        raise _Unusable(Fault("context", f"An observation of {size:,} characters is too long for any context."))
    if not ((tools := info.get("tools")) is None or isinstance(tools, list | tuple)):
        raise EsoptError(f'info["tools"] must be a list of tool schemas, not {tools!r:.200}.')
    if not ((limit := info.get("max_tokens")) is None or (isinstance(limit, Integral) and int(limit) > 0)):
        raise EsoptError(f'info["max_tokens"] must be a whole number above 0, not {limit!r:.200}.')
    try:  # a copy, since an environment may go on to edit its own list, and plain data, since it changes process
        copied = json.dumps([observation, str(info.get("suffix") or ""), tools], ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise EsoptError(f'Chat messages and info["tools"] must be plain JSON data: {error}') from error
    observation, suffix, tools = json.loads(copied.encode(errors="replace"))  # tokenizers refuse lone surrogates
    if isinstance(observation, list):
        check_messages(observation)
    return observation, suffix, tools, None if limit is None else int(limit)


def _metrics(info: Mapping[str, Any]) -> dict[str, float]:
    metrics = {}
    for name, value in info.items():
        if name not in ("success", "max_tokens") and isinstance(value, Real | np.bool_):
            with contextlib.suppress(_Unusable):  # such as NaN, for a metric that does not apply
                metrics[str(name)] = _finite(value, name)
    return metrics


def _characters(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _finite(value: Any, what: str) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.fabs(value) <= MAX_REWARD:
            return float(value)
    allowed = f"a finite number, from -{MAX_REWARD:g} to {MAX_REWARD:g}"
    raise _Unusable(Fault("machinery", f"{what} must be {allowed}, but was {value!r:.200}."))


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, _Unusable):
        return error.args[0]
    if isinstance(error, EsoptError):
        return Fault("protocol", str(error))
    detail = describe(error)
    cause: BaseException | None = error
    while cause is not None:  # HTTP clients wrap these in classes of their own
        if isinstance(cause, ConnectionError | TimeoutError):
            return Fault("machinery", detail)
        cause = cause.__context__
    return Fault("timeout" if isinstance(error, StepTimeout) else "exception", detail)
