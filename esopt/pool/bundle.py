"""A task with its data and the user's code, packed for workers that may not see the user's files."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ray import cloudpickle

from esopt.errors import EsoptError
from esopt.tasks.base import Task, UserCodeTask
from esopt.tasks.check import imported_fingerprint
from esopt.tasks.environments.hosts import ProcessHost
from esopt.tasks.environments.sessions import Environments
from esopt.usercode.importing import is_library, sources


@dataclass(frozen=True)
class TaskBundle:
    task: bytes  # pickled apart, since loading it may need the code
    folders: list[str]  # of the import path
    files: dict[str, bytes]  # the modules in them that are in use
    fingerprint: str | None

    @classmethod
    def pack(cls, task: Task, environments: Environments) -> "TaskBundle":
        folders = [Path(folder).absolute() for folder in (*sys.path, ".")]
        files = sources(sys.modules.keys() - {"__main__", "__mp_main__"})
        if isinstance(host := environments.hosts[0], ProcessHost):
            files |= host.submit(host.sources).result()
        if isinstance(task, UserCodeTask):
            location, _, attribute = getattr(task.config, task.code_key).rpartition(":")
            if location.endswith(".py"):  # a module's name holds wherever its file lies
                task, file = copy.copy(task), Path(location).absolute()
                task.config = replace(task.config, **{task.code_key: f"{file.stem}:{attribute}"})
                folders.insert(0, file.parent)
        try:
            pickled = cloudpickle.dumps(task)
        except Exception as error:
            raise EsoptError(f"Workers need a task that can be pickled: {error}") from error
        own = [str(folder) for folder in folders if not is_library(folder)]
        return cls(pickled, own, files, imported_fingerprint(environments))

    @contextmanager
    def opened(self) -> Iterator[tuple[Task, Environments]]:
        """The copies come last on the import path: where the originals are in reach, so are the files beside them."""
        with TemporaryDirectory(prefix="esopt-code-") as copies:
            for name, content in self.files.items():
                Path(copies, name).parent.mkdir(parents=True, exist_ok=True)
                Path(copies, name).write_bytes(content)
            sys.path[:] = [*self.folders, *sys.path, copies]
            task = cloudpickle.loads(self.task)
            with task.environments() as environments:
                if imported_fingerprint(environments) != self.fingerprint:
                    raise EsoptError("The task's code on a worker differs from the code that the run began with.")
                yield task, environments
