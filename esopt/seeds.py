"""Every random choice of a run is named, so none depends on what ran before it."""

from hashlib import blake2b


def derive_seed(*labels: int | str) -> int:
    """A 53-bit seed (exact in every JSON reader) for the thing that the labels name."""
    digest = blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11
