"""Every random choice of a run is named, so none depends on what ran before it."""

import json
from hashlib import blake2b
from typing import Any


def derive_seed(*labels: int | str) -> int:
    """A 53-bit seed (exact in every JSON reader) for the thing that the labels name."""
    digest = blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11


def digest(data: Any) -> str:
    """A short hash of JSON-like data."""
    return blake2b(json.dumps(data, sort_keys=True, default=str).encode(), digest_size=4).hexdigest()
