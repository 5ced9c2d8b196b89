"""Trace2Skill (arXiv 2603.25158): from scored episodes to a Markdown skill. docs/skills.md describes this API."""

from experiments.skills.coevolution import CoEvolution
from experiments.skills.distillation import distil
from experiments.skills.models import Endpoint, LocalModel, Model
from experiments.skills.skill import Domain, Skill
from experiments.skills.traces import Trace, read_traces, select, traces_of

__all__ = [
    "CoEvolution",
    "Domain",
    "Endpoint",
    "LocalModel",
    "Model",
    "Skill",
    "Trace",
    "distil",
    "read_traces",
    "select",
    "traces_of",
]
