"""Tasks: numbered problems in three splits, each played in an environment of its own."""

from esopt.config import CluesConfig, CustomConfig, GymConfig, PromptsConfig, SudokuConfig, TaskConfig, ToolsConfig
from esopt.errors import EsoptError
from esopt.tasks.base import Task
from esopt.tasks.clues import CluesTask
from esopt.tasks.episode import Problem
from esopt.tasks.gym import GymTask
from esopt.tasks.prompts import PromptsTask
from esopt.tasks.sudoku import SudokuTask
from esopt.tasks.tools import ToolsTask
from esopt.usercode.importing import load_named

__all__ = ["Problem", "Task", "make_task"]

_TASKS: dict[type[TaskConfig], type[Task]] = {
    CluesConfig: CluesTask,
    SudokuConfig: SudokuTask,
    GymConfig: GymTask,
    PromptsConfig: PromptsTask,
    ToolsConfig: ToolsTask,
}


def make_task(config: TaskConfig) -> Task:
    if isinstance(config, CustomConfig):
        kind = load_named(config.env, "task.env")
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise EsoptError("task=custom needs a subclass of esopt.Task as task.env. Environments go with task=gym.")
        return kind(config)
    if type(config) not in _TASKS:
        raise EsoptError(f"task must be one of {', '.join(kind.__name__ for kind in _TASKS)}.")
    return _TASKS[type(config)](config)
