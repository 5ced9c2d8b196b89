"""What a grid at the paper's scale will take, and whether this machine is ready for it."""

from collections.abc import Callable

import esopt
from experiments.command import Arguments
from experiments.grid import Grid


def carry_out(fill: Callable[[Arguments, Grid], None], given: Arguments, jobs: int = 1) -> None:
    """`fill` puts an experiment's cells through a grid. At the paper's scale they are first listed, for a plan."""
    grid, only_plan = Grid.of(given, jobs), given.flag("plan")
    if grid.scale == "paper":
        from experiments.planning.plan import GridPlan

        print(plan := GridPlan(fill, given), flush=True)
        grid.check_plan = plan.check
    elif only_plan:
        raise esopt.EsoptError("plan=true is for scale=paper. The README gives the minutes of the other scales.")
    if not only_plan:
        fill(given, grid)
