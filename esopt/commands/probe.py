"""One generation at each of several sigmas, with no update: which sigma and alpha suit this model and task?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, pstdev

from esopt.config import Config, ESConfig
from esopt.errors import EsoptError
from esopt.es.strategy import ES, cosine_alpha
from esopt.runs.policy import fitted_to
from esopt.tasks.episode import Ending, member_rewards, without_lost_problems
from esopt.training.diagnostics import Diagnostics, breakdown, has_collapsed, same_replies
from esopt.training.evaluation import as_config, playing
from esopt.training.progress import episode_bar

SIGMAS = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
# An update is mostly a random step, of alpha / sqrt(G) on each weight. The presets that learn walk two or three sigmas
# in a run, and ES at Scale's walks two. In a short run, no one step should leave the region that members explored.
WALK, LONGEST_STEP = 2.0, 2.5  # in sigmas


@dataclass(frozen=True)
class Trial:
    sigma: float
    reward: float  # the members' mean
    spread: float  # their standard deviation: the signal that ES learns from
    changed: float  # the share of episodes played otherwise than by the unperturbed model
    verdict: str


@dataclass(frozen=True)
class Probe:
    base_reward: float
    trials: list[Trial]
    es: ESConfig

    @property
    def suggestion(self) -> float | None:
        """The usable sigma that spreads the members' rewards most."""
        usable = [trial for trial in self.trials if trial.verdict == "usable"]
        return max(usable, key=lambda trial: trial.spread).sigma if usable else None

    @property
    def settings(self) -> dict[str, float]:
        """The suggested sigma, and an alpha for this population and length of run. Sigma's schedule keeps its shape."""
        es, sigma = self.es, self.suggestion
        if not sigma:
            return {}
        unit = replace(es, alpha=1.0)
        walk = (sum(cosine_alpha(unit, done) ** 2 for done in range(es.generations)) / es.population) ** 0.5
        found = {"es.sigma": sigma, "es.alpha": float(f"{sigma * min(WALK / walk, LONGEST_STEP):.2g}")}
        return found | ({"es.sigma_end": sigma * es.sigma_end / es.sigma} if es.sigma_end and es.sigma else {})

    def __str__(self) -> str:
        suggested = " ".join(f"{key}={value:g}" for key, value in self.settings.items())
        advice = (
            f"Try {suggested}, for {self.es.generations} generations of {self.es.population} members."
            if self.suggestion
            else "No sigma gave a usable signal. Try other sigmas, a larger es.batch, or partial rewards."
        )
        rows = [f"{t.sigma:>8g} {t.reward:>8.3f} {t.spread:>8.3f} {t.changed:>8.0%}  {t.verdict}" for t in self.trials]
        header = f"{'sigma':>8} {'reward':>8} {'spread':>8} {'changed':>8}"
        return "\n".join([header, f"{0:>8} {self.base_reward:>8.3f}", *rows, advice])


def probe(
    config: Config | str | Path,
    sigmas: Sequence[float] = SIGMAS,
    generation: int | str = "last",
    skill: str | None = None,
) -> Probe:
    """Every sigma gets the same noise, training problems and sampling seeds."""
    config = as_config(config)
    if not (isinstance(sigmas, list | tuple) and sigmas and all(isinstance(s, int | float) and s > 0 for s in sigmas)):
        raise EsoptError(f"sigmas must be a list of numbers above 0, such as [1e-3,3e-3], not {sigmas}.")
    es, trials = config.es, []
    with (
        playing(config, generation, skill) as (rollout, _),
        episode_bar(rollout, (len(sigmas) * es.population + 1) * es.batch),
    ):
        problems = rollout.task.training_problems(config.seed, 0, es.batch)
        members = ES(fitted_to(rollout.engine, config).es, rollout.engine.parameter_count, config.seed).ask()
        [base] = rollout.play([None], problems, config.seed)
        Diagnostics(config).check_episodes(base)
        for sigma in sorted(sigmas):
            played = rollout.play([replace(member, sigma=sigma) for member in members], problems, config.seed)
            kept_base, *table = without_lost_problems([base, *played])
            if cause := breakdown([e for row in (base, *played) for e in row], 1 - len(kept_base) / len(base)):
                raise EsoptError(f"Stopping: at sigma {sigma:g}, {cause}")
            rewards = member_rewards(table)
            changed = 1 - fmean(same_replies(kept_base, row) for row in table)
            if has_collapsed(table, fmean(episode.reward for episode in kept_base), kept_share=0.7):
                verdict = "too large: members do much worse than the model"
            elif len(set(rewards)) == 1:
                verdict = "no signal: rewards are tied" if changed else "too small: members are all alike"
            else:
                verdict = "usable"
            trials.append(Trial(sigma, fmean(rewards), pstdev(rewards), changed, verdict))
    return Probe(fmean(episode.reward for episode in base if episode.ending is not Ending.INFRASTRUCTURE), trials, es)
