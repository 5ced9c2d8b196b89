"""What a grid at the paper's scale will take, and whether this machine is ready for it."""

from collections.abc import Callable
from contextlib import ExitStack

import esopt
from experiments.command import Arguments
from experiments.grid import Grid


def carry_out(fill: Callable[[Arguments, Grid], None], given: Arguments, jobs: int = 1, largest: str = "paper") -> None:
    """`fill` puts an experiment's cells through a grid. The `largest` scale is planned first, and can be rehearsed."""
    grid, only_plan = Grid.of(given, jobs), given.flag("plan")
    if only_plan and grid.scale != largest:
        raise esopt.EsoptError(f"plan=true is for scale={largest}. The README gives the minutes of the other scales.")
    with ExitStack() as stack:
        if grid.scale == "rehearsal":
            from experiments.rehearsal.stage import staged

            stack.enter_context(staged(fill.__module__.split(".")[1], given, largest))
        if only_plan or grid.scale != "desk":
            from experiments.planning.plan import GridPlan

            plan = GridPlan(fill, given)
            grid.check_plan = plan.check
            if grid.scale == largest:
                print(plan, flush=True)
        if not only_plan:
            fill(given, grid)
