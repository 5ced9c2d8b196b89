# @package _global_
defaults:
  - sudoku_h5
  - _self_
task:
  horizon: 15
es:
  sigma: 7.0e-4
  sigma_end: 5.0e-4
