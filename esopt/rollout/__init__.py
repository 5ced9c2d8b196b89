"""Episodes and single replies, against any engine."""

from esopt.rollout.completion import answer, complete
from esopt.rollout.conversation import check_template
from esopt.rollout.rollout import Rollout

__all__ = ["Rollout", "answer", "check_template", "complete"]
