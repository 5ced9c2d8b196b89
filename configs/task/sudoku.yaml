name: sudoku
