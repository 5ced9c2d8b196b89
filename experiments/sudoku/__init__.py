"""ES against RL on Sudoku, by horizon: Tables 1, 2 and 6."""
