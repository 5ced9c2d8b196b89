import pytest

from esopt import Episode, Problem
from esopt.training.revisits import Revisits


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_problem_that_tells_members_apart_returns_once(scale):
    spreads, rows, played = {1: 3, 2: 2, 3: 2.5, 7: 2, 12: 0.1}, [], []
    for generation in range(4):
        revisits = Revisits(0.5, rows)
        problems = revisits.among([Problem("train", 4 * generation + index) for index in range(4)])
        table = [[Episode(0, p, 0, [], sign * scale * spreads.get(p.seed, 0)) for p in problems] for sign in (1, -1)]
        rows.append(revisits.review(problems, table))
        played.append([problem.seed for problem in problems])
    assert played == [[0, 1, 2, 3], [1, 3, 6, 7], [7, 9, 10, 11], [12, 13, 14, 15]]
    assert rows[-1]["revisit_next"] == ""


@pytest.mark.parametrize("method", ["es", "grpo"])
def test_a_run_revisits_the_same_problems_after_resuming(train, history, method):
    settings, seeds = ["revisit=0.5", "es.sigma_end=0.05", f"method={method}", "rl.batch=3"], []
    length = "es.generations" if method == "es" else "rl.generations"

    def note(generation):
        seeds.append([str(episode.problem.seed) for episode in generation.episodes[0]])

    train(*settings, f"{length}=3", "run_dir=unbroken", hook=note)
    for generations in (1, 3):
        train(*settings, f"{length}={generations}", hook=note)
    assert seeds[:3] == seeds[3:] and seeds[1][0] in seeds[0]
    assert history()[0]["stats"]["revisit_next"] == seeds[1][0]
