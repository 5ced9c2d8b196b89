"""Which tensors `es.parameters` means. Histories store that setting, so its meaning is part of their format."""

import glob
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import filter as matching

from esopt.errors import EsoptError
from esopt.es.update import Parameters


def select(parameters: Parameters, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """In the order of `shapes`, which go by the checkpoint's names."""
    if parameters == "all":
        return list(shapes)
    if parameters == "matrices":
        found = {"matrices": _layer_matrices(shapes)}
    else:
        found = {pattern: matching(shapes, pattern) for pattern in parameters}
    if unmatched := [pattern for pattern, names in found.items() if not names]:
        examples = ", ".join(list(shapes)[:3])
        raise EsoptError(f"es.parameters: {unmatched[0]} matches no tensor. Tensor names look like {examples}.")
    chosen = set().union(*found.values())
    return [name for name in shapes if name in chosen]


def describe(names: Collection[str], shapes: Mapping[str, Sequence[int]]) -> Parameters:
    """The inverse of `select`, as briefly as it can be said."""
    chosen = set(names)
    if chosen == shapes.keys():
        return "all"
    if chosen and chosen == set(_layer_matrices(shapes)):
        return "matrices"
    whole = {pattern for pattern in set(map(in_any_layer, chosen)) if chosen.issuperset(matching(shapes, pattern))}
    patterns = (in_any_layer(n) if in_any_layer(n) in whole else glob.escape(n) for n in shapes if n in chosen)
    return tuple(dict.fromkeys(patterns))


def in_any_layer(name: str) -> str:
    """The pattern for this tensor and its like in the other layers."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", glob.escape(name))


def is_stack(shape: Sequence[int]) -> bool:
    """Of matrices, such as the experts of a mixture. A convolution's filters, which are 1 high, are not."""
    return len(shape) == 3 and min(shape[1:]) > 1


def holds_matrices(shape: Sequence[int]) -> bool:
    return len(shape) == 2 or is_stack(shape)


def _layer_matrices(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """They are in a numbered layer, so none is an embedding or the head."""
    return [name for name, shape in shapes.items() if re.search(r"\.\d+\.", name) and shape[1:] and min(shape[-2:]) > 1]
