"""The contenders, each an engine, so that all go through the same training loop and the same meter."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

import esopt
from esopt import Decoder, Engine, Reply, Request


class Reference(esopt.TransformersEngine):
    """The published procedure: for each member add `torch.randn` noise, call `generate` a turn, and subtract it."""

    def capacity(self, member: esopt.Member | None) -> int:
        return 1

    @contextmanager
    def decoder(self, members: Sequence[esopt.Member | None], sampling: esopt.SamplingConfig) -> Iterator[Decoder]:
        [member] = members
        if member:
            self._add_noise(member.seed, member.sigma)
        yield _Generate(self, sampling)
        if member:
            self._add_noise(member.seed, -member.sigma)

    def apply(self, update: esopt.Update) -> None:
        for member, coefficient in update.terms:
            self._add_noise(member.seed, update.step_size * coefficient)

    def _add_noise(self, seed: int, scale: float) -> None:
        generator = torch.Generator(self.model.device).manual_seed(seed)
        for tensor in self.model.parameters():
            tensor.add_(
                torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=tensor.dtype), alpha=scale
            )


class _Generate:
    """All of a member's waiting episodes in one left-padded call."""

    def __init__(self, engine: Reference, sampling: esopt.SamplingConfig) -> None:
        self.model, self.chat, self.sampling = engine.model, engine.chat, sampling
        self.computed_tokens = 0
        self._waiting: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def release(self, episode: int) -> None:
        """`generate` keeps nothing between turns."""

    def step(self) -> list[Reply]:
        requests, self._waiting = self._waiting, []
        if not requests:
            return []
        width, sampling = max(len(request.prompt) for request in requests), self.sampling
        ids = torch.tensor([[-1] * (width - len(r.prompt)) + r.prompt for r in requests], device=self.model.device)
        sampled = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
        output = self.model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(request.max_tokens for request in requests),
            pad_token_id=0,
            do_sample=sampling.temperature > 0,
            **(sampled if sampling.temperature else {}),
        )
        self.computed_tokens += output.numel() - len(requests)
        end, replies = self.model.generation_config.eos_token_id, []
        for request, row in zip(requests, output[:, width:].tolist(), strict=True):
            tokens = row[: min(request.max_tokens, row.index(end) + 1 if end in row else len(row))]
            replies.append(Reply(request.episode, tokens, self.chat.decode(tokens), cut_off=end not in tokens))
        return replies


class Inference(esopt.TransformersEngine):
    """The same batch on the unperturbed weights. Members keep their separate caches, so the tokens are the same."""

    def decoder(self, members: Sequence[esopt.Member | None], sampling: esopt.SamplingConfig) -> Any:
        return super().decoder([None] * len(members), sampling)

    def apply(self, update: esopt.Update) -> None:
        """Inference has no update."""


class Timed(Engine):
    """Wraps an engine, and adds up the seconds that it spends perturbing, restoring and updating."""

    def __init__(self, engine: esopt.TransformersEngine) -> None:
        self.engine, self.model = engine, engine.model
        self.chat, self.parameter_count = engine.chat, engine.parameter_count
        self.context, self.rows = engine.context, engine.rows
        self.noise_seconds = [0.0]  # by generation
        self._created, self.seconds_to_first_update = _now(), 0.0

    def capacity(self, member: esopt.Member | None) -> int:
        return self.engine.capacity(member)

    def fingerprint(self) -> str:
        return "not taken"  # these runs are never replayed, and hashing 54 GB would take a minute

    @contextmanager
    def decoder(self, members: Sequence[esopt.Member | None], sampling: esopt.SamplingConfig) -> Iterator[Decoder]:
        with ExitStack() as stack:
            with self._timing(counts=members[0] is not None):
                decoder = stack.enter_context(self.engine.decoder(members, sampling))
            yield decoder
            with self._timing(counts=members[0] is not None):
                stack.close()

    def apply(self, update: esopt.Update) -> None:
        with self._timing(counts=True):
            self.engine.apply(update)
        self.noise_seconds.append(0.0)
        self.seconds_to_first_update = self.seconds_to_first_update or _now() - self._created

    @contextmanager
    def _timing(self, counts: bool) -> Iterator[None]:
        start = _now()
        yield
        self.noise_seconds[-1] += counts * (_now() - start)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def make(contender: str, model: Any, tokenizer: Any, batch: esopt.BatchConfig) -> Timed:
    kind = {"reference": Reference, "inference": Inference}.get(contender, esopt.TransformersEngine)
    return Timed(kind(model, esopt.Chat(tokenizer), replace(batch, kernels=contender != "plain")))
