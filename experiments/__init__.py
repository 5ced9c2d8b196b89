"""A folder for each table: `python -m experiments.NAME` writes its CSVs to results/NAME."""
