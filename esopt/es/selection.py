"""Which tensors `es.parameters` means. Histories store that setting, so its meaning is part of their format."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import filter as matching

from esopt.errors import EsoptError
from esopt.es.update import Parameters


def select(parameters: Parameters, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """In the order of `shapes`, which go by the checkpoint's names."""
    if parameters == "all":
        return list(shapes)
    if parameters == "matrices":  # in a numbered layer, so no embedding or head; a convolution's filters are 1 high
        found = {"matrices": [n for n, s in shapes.items() if re.search(r"\.\d+\.", n) and s[1:] and min(s[-2:]) > 1]}
    else:
        found = {pattern: matching(shapes, pattern) for pattern in parameters}
    if unmatched := [pattern for pattern, names in found.items() if not names]:
        examples = ", ".join(list(shapes)[:3])
        raise EsoptError(f"es.parameters: {unmatched[0]} matches no tensor. Their names are like {examples}.")
    chosen = set().union(*found.values())
    return [name for name in shapes if name in chosen]
