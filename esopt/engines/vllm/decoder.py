"""Our requests as vLLM's. It samples the tokens, and our own rule ends the replies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from esopt.engines.drafts import Draft, Finisher
from esopt.engines.protocol import Reply, Request
from esopt.errors import EsoptError


class VllmDecoder:
    """With `adapters`, there is one for each member. Without, the weights serve as they are."""

    def __init__(self, llm: Any, finisher: Finisher, salt: str, adapters: Sequence[Any] = ()) -> None:
        sampling = finisher.config
        if not (sampling.temperature == 0 or 0.01 <= sampling.temperature <= 2):
            raise EsoptError("With engine=vllm, sampling.temperature must be 0, or from 0.01 to 2.")
        if abs(sampling.presence_penalty) > 2:
            raise EsoptError("With engine=vllm, sampling.presence_penalty must be from -2 to 2.")
        self._llm, self._finisher, self._salt, self._adapters = llm, finisher, salt, adapters
        self._drafts: dict[str, Draft] = {}
        self._submitted = 0
        self.computed_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._drafts)

    def submit(self, request: Request) -> None:
        sampling, name = self._finisher.config, f"{self._salt}/{self._submitted}"
        parameters = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=sampling.repetition_penalty,
            seed=request.seed,
            max_tokens=request.max_tokens,
            ignore_eos=True,
            stop_token_ids=sorted(self._finisher.end_tokens),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        prompt = {"type": "token", "prompt_token_ids": request.prompt, "cache_salt": self._salt}
        adapter = self._adapters[request.member] if self._adapters else None  # its name is in each cached block's key
        self._llm.add_request(name, prompt, parameters, lora_request=adapter)
        self._drafts[name] = Draft(request)
        self._submitted += 1

    def step(self) -> list[Reply]:
        replies = []
        for output in self._llm.step() if self._drafts else ():
            draft = self._drafts[output.request_id]
            extended = (self._finisher.extend(draft, token) for token in output.outputs[0].token_ids)
            if reply := next(filter(None, extended), None):
                replies.append(reply)
                self.computed_tokens += len(draft.tokens) - 1 - (output.num_cached_tokens or 0)
                del self._drafts[output.request_id]
                if not output.finished:  # at a stop string
                    self._llm.abort_request([output.request_id])
            elif output.finished:
                raise EsoptError(f"vLLM gave up on a reply: {output.outputs[0].finish_reason}.")
        return replies

    def release(self, episode: int) -> None:
        """vLLM evicts cached blocks by itself."""

    def abandon(self) -> None:
        """Nothing may go on decoding once the weights are another member's."""
        self._llm.abort_request(list(self._drafts))


def predictions(llm: Any, tokens: Sequence[int], salt: str) -> np.ndarray:
    """vLLM names only the likeliest tokens, so the probability that is left is spread evenly over the others."""
    model = llm.vllm_config.model_config
    size = model.get_vocab_size()
    count = min(model.max_logprobs if model.max_logprobs > 0 else size, size - 1)
    output = _read(llm, tokens, salt, count)
    table = np.empty((len(tokens), size), np.float32)
    for row, named in zip(table, [*output.prompt_logprobs[1:], *output.outputs[0].logprobs], strict=True):
        values = np.array([entry.logprob for entry in named.values()])
        row[:] = np.log(max(1 - np.exp(values).sum(), 1e-9) / max(size - len(named), 1))
        row[list(named)] = values
    return table


def log_likelihoods(llm: Any, tokens: Sequence[int], salt: str, adapter: Any = None) -> np.ndarray:
    """Of each token after the first."""
    named = _read(llm, tokens, salt, 0, adapter).prompt_logprobs
    return np.array([named[place][tokens[place]].logprob for place in range(1, len(tokens))])


def _read(llm: Any, tokens: Sequence[int], salt: str, likeliest: int, adapter: Any = None) -> Any:
    counts = {"logprobs": likeliest, "prompt_logprobs": likeliest}
    prompt = {"type": "token", "prompt_token_ids": list(tokens), "cache_salt": salt}
    llm.add_request(
        salt, prompt, SamplingParams(temperature=0, max_tokens=1, detokenize=False, **counts), lora_request=adapter
    )
    while not (finished := [output for output in llm.step() if output.finished]):
        pass
    return finished[0]
