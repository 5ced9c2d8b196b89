"""Language models as esopt needs them: `protocol` says what that is, and `transformers` and `vllm` provide it."""

from esopt.engines.protocol import Decoder, Engine, Reply, Request

__all__ = ["Decoder", "Engine", "Reply", "Request"]
