import pytest

from esopt import Config
from esopt.tasks import Problem
from esopt.tasks.episode import Episode, Turn
from esopt.training.diagnostics import Diagnostics


def generation(*members):
    """Each member is (its reply's token, its reward)."""
    return [
        [Episode(0, Problem("train", 0), 0, [Turn("", [1], [token])], reward, success=reward == 1)]
        for token, reward in members
    ]


HEALTHY, ALIKE = generation((1, 0.3), (2, 0.8)), generation((1, 0.5), (1, 0.5))
SOLVED, TIED, COLLAPSED = generation((1, 1), (1, 1)), generation((1, 0.5), (2, 0.5)), generation((1, 0), (2, 0.1))


@pytest.mark.parametrize(
    ("generations", "warning"),
    [
        ([ALIKE, ALIKE, HEALTHY, ALIKE, COLLAPSED, TIED], None),
        ([HEALTHY, *[SOLVED] * 5], None),
        ([ALIKE, SOLVED, SOLVED], "all alike"),  # easy problems do not hide a sigma that is too small
        ([ALIKE] * 5, "all alike"),
        ([HEALTHY, *[TIED] * 3], "nothing was learnt"),
        ([COLLAPSED] * 3, "have collapsed at"),
    ],
)
def test_only_a_lasting_symptom_is_reported_and_only_once(caplog, generations, warning):
    diagnostics = Diagnostics(Config())
    diagnostics.base_reward = 0.6
    for table in generations:
        diagnostics.check_generation(table, table, sigma=0.01)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])
