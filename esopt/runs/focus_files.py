"""focus-NAME.safetensors: the directions that a history's focused noise reads."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load, save

from esopt.errors import EsoptError
from esopt.es.update import Focus
from esopt.io import write_whole

SEPARATOR = ","  # between the names of matrices that read one input, and so share their directions


def save_focus(focus: Focus, run_dir: Path) -> None:
    sharing: dict[int, list[str]] = {}
    for name, basis in focus.bases.items():
        sharing.setdefault(id(basis), []).append(name)
    write_whole(_path(focus.name, run_dir), save({SEPARATOR.join(n): focus.bases[n[0]] for n in sharing.values()}))


def load_focus(name: str, run_dir: Path) -> Focus:
    path = _path(name, run_dir)
    advice = "The history cannot be replayed without it. Restore it from a backup."
    try:
        stored = load(path.read_bytes())
    except (FileNotFoundError, SafetensorError) as error:
        raise EsoptError(f"{path} is missing or damaged. {advice}") from error
    focus = Focus.of({matrix: basis for names, basis in stored.items() for matrix in names.split(SEPARATOR)})
    if focus.name != name:
        raise EsoptError(f"{path} is damaged, or from another run. {advice}")
    return focus


def _path(name: str, run_dir: Path) -> Path:
    return run_dir / f"focus-{name}.safetensors"
