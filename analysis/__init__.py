"""Tables and figures from the CSVs. `python -m analysis` runs the notebooks, which call this package."""

from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results"
