"""Evolving-RL (arXiv 2605.10663), for `esopt train method=evolving_rl`. docs/evolving-rl.md is the manual.

What is exported here tests a model with skills, and needs no TRL.
"""

from .extractor import Extractor
from .library import Library

__all__ = ["Extractor", "Library"]
