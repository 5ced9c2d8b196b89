"""Heuristic design by Sample and EoH, with and without ES: Tables 5 and 15 to 18."""
