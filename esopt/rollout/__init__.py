"""Episodes and single replies, against any engine."""

from esopt.rollout.rollout import Rollout, answer, check_template, complete

__all__ = ["Rollout", "answer", "check_template", "complete"]
