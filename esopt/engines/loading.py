"""Opens the engine that the settings ask for, on this machine. torch is imported only then."""

from collections.abc import Callable
from pathlib import Path

from esopt.config import Config
from esopt.engines.chat import Chat
from esopt.engines.protocol import LocalEngine

ChatCheck = Callable[[Chat], object]


def open_local_engine(config: Config, spill_dir: Path, check: ChatCheck = bool) -> LocalEngine:
    """`check` is called before the weights load."""
    from esopt.engines.checkpoint import Checkpoint

    checkpoint = Checkpoint(config.model)
    check(checkpoint.chat)
    if config.engine == "vllm":
        from esopt.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, config, spill_dir)
    return checkpoint.engine(config.batch, spill_dir)
