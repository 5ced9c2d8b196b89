# @package _global_
# Agentic ESOpt on Sudoku with 5 blanks, as in Table 1 of the paper.
model:
  name: Qwen/Qwen3.5-4B
  dtype: bfloat16
task:
  name: sudoku
  horizon: 5
es:
  population: 32
  generations: 100
  batch: 32
  sigma: 1.0e-3
  sigma_end: 2.5e-4
  alpha: 5.0e-4
  noise: independent
  common_sampling: false
sampling:
  max_tokens: 64
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  presence_penalty: 1.5
eval:
  episodes: 96  # three sampled passes over the 32 puzzles
  every: 10
