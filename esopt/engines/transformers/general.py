"""Any model's own forward pass, with a member for each row of the batch. Nothing here knows an architecture."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch

from esopt.engines.transformers.batch import Owners
from esopt.engines.transformers.experts import are_plain_experts, experts_forward
from esopt.engines.transformers.generating import generate, ignores_padding
from esopt.engines.transformers.perturbed import OutOfReach, Perturbed
from esopt.engines.transformers.population import Population
from esopt.es.selection import in_any_layer
from esopt.es.update import Member
from esopt.es.weights import Weights

TRIAL_ROWS, TRIAL_TOKENS = 7, 5  # primes, so that an axis of anything else is not taken for the rows


class GeneralNetwork:
    """`names` gives each parameter's stored name by its id."""

    def __init__(self, model: Any, weights: Weights, names: dict[int, str]) -> None:
        self._model, self._names = model, names
        self.population = Population(weights)

    @cached_property
    def may_pad(self) -> bool:
        return ignores_padding(self._model)

    @cached_property
    def reachable(self) -> set[str]:
        """The tensors that can differ from row to row, as a short trial shows. Those that text never uses are not."""
        names = set(self._names.values())
        self.population.load([Member(0, 0.0, rank=1)])
        tokens = torch.arange(TRIAL_ROWS * TRIAL_TOKENS, device=self._model.device).view(TRIAL_ROWS, -1)
        while True:
            try:
                with self.serving([0] * TRIAL_ROWS, names) as used:
                    generate(self._model, tokens, max_new_tokens=2)
                return used
            except OutOfReach as error:
                names = {name for name in names if in_any_layer(name) != in_any_layer(error.name)}

    @contextmanager
    def serving(self, rows: Sequence[int], names: set[str]) -> Iterator[set[str]]:
        """Inside, row i of a batch has these tensors of the loaded member `rows[i]`. Yields those used so far."""
        members, used = torch.tensor(rows, device=self._model.device), set[str]()

        @cache
        def owners_of(count: int) -> Owners | None:
            each, left_over = divmod(count, len(rows))  # a layer may have flattened the rows and their tokens
            size, dtype = self.population.size, self._model.dtype
            return None if left_over else Owners(members.repeat_interleave(each), size, dtype, count, [])

        def noting(noted: list[str], count: int) -> Owners | None:
            used.update(noted)
            return owners_of(count)

        # An attribute of the instance hides the parameter from `forward`, and leaves the module's own tables alone.
        hidden: list[tuple[Any, str, Any]] = []
        for module in self._model.modules():
            own = {key: (self._names[id(tensor)], tensor) for key, tensor in module.named_parameters(recurse=False)}
            chosen = {key: pair for key, pair in own.items() if pair[0] in names}
            if chosen and are_plain_experts(module):
                owners = partial(noting, [name for name, _ in chosen.values()])
                hidden.append((module, "forward", experts_forward(module, self._names, self.population, owners)))
                continue
            for key, (name, tensor) in chosen.items():
                owners = partial(noting, [name])
                hidden.append((module, key, Perturbed(name, tensor, self.population, owners, tensor.dtype)))
        try:
            for module, key, stand_in in hidden:
                vars(module)[key] = stand_in
            yield used
        finally:
            for module, key, _ in hidden:
                vars(module).pop(key, None)
