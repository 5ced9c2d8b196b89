"""Tables and figures from the CSVs. `python -m analysis` runs the notebooks, which call this package."""
