"""What a grid at the paper's scale will cost, estimated as the paper counts FLOPs."""

import esopt
from experiments.grid import Cell
from experiments.sudoku import cells, probes
from experiments.training import train

PARAMETERS = {"Qwen/Qwen3.5-4B": 4.21e9, "Qwen/Qwen3.5-9B": 8.95e9, "Qwen/Qwen3.5-27B": 26.9e9}
FLOPS_A_PARAMETER = {"es": 2, "grpo": 8, "ppo": 14}  # for each token
TOKENS_A_TURN = 730
FLOPS_A_SECOND = 4e14  # assumed of one H100


def flops(cell: Cell) -> float:
    """With one turn a blank, and without the evaluations during training."""
    config = esopt.configure(*(argument for argument in cell.arguments if isinstance(argument, str)))
    assert isinstance(config.task, esopt.SudokuConfig)
    episodes, factor = config.eval.episodes or 0, 2
    if cell.work in (train, cells.train_and_choose):
        group = config.es.population if config.method == "es" else config.in_use()["rl"]["group"]
        episodes = config.schedule.generations * config.schedule.batch * group
        factor = FLOPS_A_PARAMETER[config.method]
    elif cell.work is probes.landscape:
        episodes *= cell.arguments[1] ** 2
    elif cell.work is probes.variance:
        factor = 10  # two rollouts, and a forward and backward pass
    return factor * PARAMETERS[config.model.name] * episodes * config.task.horizon * TOKENS_A_TURN


def describe(tables: dict[str, list[Cell]]) -> str:
    costs = [(f"{table}/{cell.name}", flops(cell)) for table, grid in tables.items() for cell in grid]
    costs.append((f"Estimated total, at an assumed {FLOPS_A_SECOND / 1e12:.0f} TFLOP/s", sum(c for _, c in costs)))
    return "\n".join(
        f"{name:<80}{c / 1e18:7.2f} EFLOPs{c / FLOPS_A_SECOND / 3600:7.1f} H100-hours" for name, c in costs
    )
