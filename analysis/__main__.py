"""python -m analysis [results=DIR]: every table and figure. python -m analysis DIR: those of your own runs or study."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from analysis import RESULTS
from esopt import EsoptError, read_sweep

NOTEBOOKS = Path(__file__).with_name("notebooks")


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    given = sys.argv[1] if sys.argv[1:] else f"results={RESULTS}"
    folder = Path(given.removeprefix("results=").removeprefix("sweep=")).expanduser().absolute()
    if sys.argv[2:] or not folder.is_dir():
        raise SystemExit(f"{__doc__}\nGive one folder that exists, or none.")
    if given.startswith("results="):
        os.environ["ESOPT_RESULTS"] = str(folder)
        # A notebook belongs to the experiments whose folders it names. Its quotes are escaped, since it is JSON.
        quoted = [f'results() / \\"{experiment.name}\\"' for experiment in folder.iterdir()]
        names = sorted(book.stem for book in NOTEBOOKS.glob("*.ipynb") if any(q in book.read_text() for q in quoted))
        if not names:
            raise SystemExit(f"{folder} holds no experiment's folder, such as sudoku.")
    elif names := ["study"] * (folder / "study.csv").exists() + ["sweep"] * bool(read_sweep(folder)):
        os.environ["ESOPT_FOLDER"] = str(folder)
    else:
        raise SystemExit(f"No run under {folder} has finished a generation. For experiments' CSVs, give results=DIR.")
    _execute(names)
    print(f"Tables and figures are under {folder}")


def _execute(names: list[str]) -> None:
    """One kernel runs them all, so that pandas, SciPy and Matplotlib are imported once."""
    import nbformat
    from nbclient import NotebookClient

    joined = nbformat.v4.new_notebook()
    starts = {}
    for name in names:
        starts[len(joined.cells)] = name
        joined.cells += [nbformat.v4.new_code_cell("%reset -f"), *nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells]

    def announce(cell: object, cell_index: int) -> None:
        if cell_index in starts:
            print(f"{starts[cell_index]}.ipynb", flush=True)

    client = NotebookClient(joined, resources={"metadata": {"path": NOTEBOOKS}}, on_cell_start=announce)
    with TemporaryDirectory() as sockets:
        client.km = client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", f"{sockets}/kernel"  # private files, not ports that others can reach
        client.km.kernel_spec_manager.kernel_dirs = []  # so the kernel is this Python, whatever else is registered
        client.execute()


if __name__ == "__main__":
    try:
        main()
    except EsoptError as error:
        raise SystemExit(str(error)) from error
