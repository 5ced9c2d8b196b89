"""One episode's calls to its environment, with retries that tell what a reply caused from what merely broke.

A failed call is tried again on a fresh environment that is first given the same replies. Then:

    it works, after the same observations               the episode goes on
    it raises or times out again, on the same reply,
      and an episode that once worked still does        the reply caused it: an outcome
    anything else                                       the infrastructure failed: no reward at all
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count

from esopt.tasks.environments.hosts import Host
from esopt.tasks.environments.protocol import Factory, Fault, Transition

RETRY_PAUSES = (0.0, 0.25)  # seconds
FINAL = ("protocol", "context")  # kinds of fault that no retry cures


class Environments:
    """Spreads episodes over hosts. Leaving its `with` block closes every environment."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self.hosts = hosts
        self.known_good: Session | None = None  # the latest episode that ran to its end
        self.numbers = count()
        self._load = dict.fromkeys(hosts, 0)

    def __enter__(self) -> "Environments":
        return self

    def __exit__(self, *_: object) -> None:
        for host in self.hosts:
            host.shut_down()

    def open(self, factory: Factory, seed: int) -> "Session":
        host = min(self.hosts, key=self._load.__getitem__)
        self._load[host] += 1
        return Session(self, host, factory, seed)

    def close(self, session: "Session") -> Future[None]:
        self._load[session.host] -= 1
        return session.host.submit(partial(session.host.close, session.number))


class Session:
    def __init__(self, environments: Environments, host: Host, factory: Factory, seed: int) -> None:
        self.environments, self.host, self.factory, self.seed = environments, host, factory, seed
        self.number = next(environments.numbers)
        self._replies: list[str] = []
        self._seen: list[Transition] = []

    def advance(self, reply: str | None = None, retry: bool = True) -> Future[Transition | Fault]:
        """Reset, or step with `reply`."""
        return self.host.submit(partial(self._advance, reply, retry))

    def _advance(self, reply: str | None, retry: bool) -> Transition | Fault:
        if reply is None:
            result = self._replay()
        else:
            self._replies.append(reply)
            result = self.host.step(self.number, reply) or self._replay()
        if isinstance(result, Fault) and retry:
            result = self._retry(result)
        if isinstance(result, Transition):
            result = _sharing(result, self._seen[-1]) if self._seen else result
            self._seen.append(result)
            if result.done:
                self.environments.known_good = self
        return result

    def _retry(self, fault: Fault) -> Transition | Fault:
        for pause in RETRY_PAUSES:
            if fault.kind in FINAL:
                return fault
            time.sleep(pause)
            result = self._replay()
            if isinstance(result, Transition):
                return result
            recurred = result.kind == fault.kind and fault.kind in ("exception", "timeout")
            if recurred and self._infrastructure_works():
                return result
            fault = result
        return fault if fault.kind in FINAL else replace(fault, kind="machinery")

    def _replay(self) -> Transition | Fault:
        """Bring a fresh environment to the latest reply. Only a fault on that very reply keeps its kind."""
        self.host.close(self.number)
        result = self.host.reset(self.number, self.factory, self.seed)
        earlier: list[Transition] = []
        for reply in self._replies:
            if isinstance(result, Fault):
                break
            earlier.append(result)
            result = self.host.step(self.number, reply) or Fault("machinery", "the environment's process was lost")
        if isinstance(result, Fault):
            on_latest_reply = self._replies and len(earlier) == len(self._replies)
            return result if on_latest_reply or result.kind in FINAL else replace(result, kind="machinery")
        if any(now != then for now, then in zip(earlier, self._seen, strict=False)):
            return Fault("machinery", "after a failure, the same seed and replies gave different observations")
        return result

    def _infrastructure_works(self) -> bool:
        good = self.environments.known_good
        if good is None:
            return True
        control = Session(self.environments, self.host, good.factory, good.seed)
        control._replies = good._replies
        try:
            return isinstance(control._replay(), Transition)
        finally:
            self.host.close(control.number)


def _sharing(new: Transition, old: Transition) -> Transition:
    """An environment may give the whole chat every turn. What it repeats is kept in memory once."""
    observation = new.observation
    if isinstance(observation, list) and isinstance(old.observation, list):
        earlier = [was if was == now else now for was, now in zip(old.observation, observation, strict=False)]
        observation = earlier + observation[len(earlier) :]
    return replace(new, observation=observation, tools=old.tools if old.tools == new.tools else new.tools)
