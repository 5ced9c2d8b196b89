"""Triton twins of `operations`. They read packed tokens and the cache where they lie, and never wait for the host."""

from esopt.engines.transformers.kernels.attention import attend
from esopt.engines.transformers.kernels.convolution import convolve
from esopt.engines.transformers.kernels.delta import delta_rule
from esopt.engines.transformers.kernels.flipout import form, multiply_twice
from esopt.engines.transformers.kernels.low_rank import add_low_rank, form_low_rank, gated
from esopt.engines.transformers.kernels.norm import normalise

__all__ = [
    "add_low_rank",
    "attend",
    "convolve",
    "delta_rule",
    "form",
    "form_low_rank",
    "gated",
    "multiply_twice",
    "normalise",
]
