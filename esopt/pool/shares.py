"""Cuts a generation into jobs. The cut depends on sizes alone, so a job gives the same result whoever does it."""

from collections.abc import Sequence
from math import ceil


def shares(owners: Sequence[int], workers: int, capacity: int, most: int) -> list[list[int]]:
    """The places in `owners`, by job. A job has at most `capacity` members and `most` places.

    A member stays in one job, which keeps its prefixes together, unless it is too large or workers would be idle.
    """
    places: dict[int, list[int]] = {}
    for place, owner in enumerate(owners):
        places.setdefault(owner, []).append(place)
    rows = list(places.values())
    together = min(capacity, ceil(len(rows) / workers), max(most // max(map(len, rows), default=1), 1)) or 1
    groups = [[place for row in rows[i : i + together] for place in row] for i in range(0, len(rows), together)]
    jobs = []
    for group in groups:
        pieces = min(max(workers // len(groups), ceil(len(group) / most)), len(group))
        jobs += [group[len(group) * i // pieces : len(group) * (i + 1) // pieces] for i in range(pieces)]
    return jobs
