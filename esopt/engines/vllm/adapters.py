"""Low-rank members as LoRA adapters, which vLLM serves together in one batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from esopt.engines.adapter_writer import save_adapter
from esopt.es.noise import CPU, factors
from esopt.es.update import Member

_numbers = count(1)  # none is used twice, so vLLM cannot take a member for an earlier one


@contextmanager
def adapters_of(llm: Any, members: Sequence[Member], shapes: Mapping[str, torch.Size]) -> Iterator[list[LoRARequest]]:
    """For their noise on these matrices. vLLM's public interface reads adapters from files, which here are small."""
    scale = members[0].sigma / members[0].rank ** 0.5
    noise = {name.removesuffix(".weight"): factors(members, name, shape, CPU) for name, shape in shapes.items()}
    adapters = []
    with TemporaryDirectory(prefix="esopt-members-") as scratch:
        try:
            for index, number in zip(range(len(members)), _numbers, strict=False):
                (folder := Path(scratch, str(number))).mkdir()
                save_adapter({name: (a[index], b[index].T * scale) for name, (b, a) in noise.items()}, folder)
                adapters.append(LoRARequest(f"member-{number}", number, str(folder)))
            yield adapters
        finally:
            for adapter in adapters:
                llm.remove_lora(adapter.lora_int_id)
