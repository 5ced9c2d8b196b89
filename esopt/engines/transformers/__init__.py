"""The engine on transformers' model definitions. docs/engine.md is its map."""

from esopt.engines.transformers.engine import TransformersEngine

__all__ = ["TransformersEngine"]
