# @package _global_
# GRPO-B in Table 1 of the paper: it trains with unfiltered sampling, and keeps the presence penalty.
defaults:
  - sudoku_grpo_a
  - _self_
rl:
  temperature: 1.0
  top_p: 1.0
  top_k: 0
