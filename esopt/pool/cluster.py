"""Starts a private Ray on this machine, or joins a cluster."""

import logging
import os
import shutil
import signal
import site
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from esopt.config import Config
from esopt.errors import EsoptError


@contextmanager
def connected(config: Config) -> Iterator[dict[str, Any]]:
    """Yields the options of a worker's actor. A connection that the caller has made is used, and left open."""
    if not find_spec("ray"):
        raise EsoptError(f"workers={config.workers} needs Ray. In the esopt checkout, run: pip install '.[ray]'")
    import ray

    with ExitStack() as stack:
        # Environment processes see their worker go, and need a moment to close their environments.
        variables = {"RAY_kill_child_processes_on_worker_exit": "false"}
        if not ray.is_initialized():
            if config.cluster:
                _init(config.cluster)
            else:
                variables["HOME"] = str(Path.home())
                _start_here(Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))))
            stack.callback(ray.shutdown)
        yield {"runtime_env": {"env_vars": variables}} | _resources(config, ray.cluster_resources())


def _start_here(home: Path) -> None:
    """Whoever reaches Ray's ports can run code, so it listens on loopback only, and asks for its token even there."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    # Ray's head asks the clouds' metadata addresses where it runs, unless its home holds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    ensure_token_if_auth_enabled()  # in the real home, which the workers have
    if (tokens := Path.home() / ".ray").is_dir():
        shutil.copytree(tokens, home / ".ray")
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, private, HOME=str(home), PYTHONUSERBASE=site.getuserbase()),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # the first variable, as read at import
    ):
        _init("local", include_dashboard=False, num_cpus=len(os.sched_getaffinity(0)))


def _init(address: str, **options: Any) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        advice = "" if address == "local" else "\nFor this machine alone, use cluster=null."
        raise EsoptError(f"Cannot reach Ray at {address}: {error}{advice}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray puts in its own


def _resources(config: Config, available: dict[str, float]) -> dict[str, int]:
    on_gpus = config.model.device == "cuda" or (config.model.device == "auto" and "GPU" in available)
    gpus = config.vllm.get("tensor_parallel_size", 1) if config.engine == "vllm" else 1
    each = {"CPU": 1, "GPU": gpus if on_gpus else 0}
    for kind, count in reversed(each.items()):
        if (needed := count * config.workers) > (found := available.get(kind, 0)):
            where = "the cluster" if config.cluster else "this machine"
            raise EsoptError(f"workers={config.workers} needs {needed} {kind}s, and {where} has {found:g}.")
    return {"num_cpus": each["CPU"], "num_gpus": each["GPU"]}
