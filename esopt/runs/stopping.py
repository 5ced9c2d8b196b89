"""Early stopping. It depends only on what a run has stored, so a resumed run stops where an unbroken one does."""

from collections.abc import Mapping, Sequence

from esopt.config import EvalConfig


def reason_to_stop(config: EvalConfig, seconds: Sequence[float], validation_rewards: Mapping[int, float]) -> str | None:
    """Why the run ends after the generations that took these `seconds`, if it does. Rewards are by generation."""
    if config.stop_after_hours and sum(seconds) >= 3600 * config.stop_after_hours:
        return f"training has taken eval.stop_after_hours={config.stop_after_hours:g}"
    scheduled = sorted(number for number in validation_rewards if config.every and number % config.every == 0)
    if config.patience and scheduled and scheduled[-1] == len(seconds):
        best = max(scheduled, key=validation_rewards.__getitem__)  # the earliest of equals
        if sum(number > best for number in scheduled) >= config.patience:
            return f"the validation reward has not improved since generation {best} (eval.patience={config.patience})"
    return None
