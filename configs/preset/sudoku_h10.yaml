# @package _global_
defaults:
  - sudoku_h5
  - _self_
task:
  horizon: 10
