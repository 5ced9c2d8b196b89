"""Lets the user's functions be plain or async."""

import asyncio
import inspect
from functools import cache
from typing import Any

_loop = cache(asyncio.new_event_loop)  # one for the process, since an async client stays bound to its first loop


def awaited(result: Any) -> Any:
    """What a function returned, or if it is async, what it returns in the end."""
    if not inspect.isawaitable(result):
        return result
    future = asyncio.ensure_future(result, loop=_loop())
    try:
        return _loop().run_until_complete(future)
    finally:
        future.cancel()  # after a time limit, it must not go on during the next call
