# @package _global_
# GRPO-A in Table 1 of the paper: it trains with the sampling that evaluation uses. Set task.horizon to 5, 10 or 15.
defaults:
  - sudoku_h5
  - _self_
method: grpo
rl:
  group: 8
  generations: 100
  batch: 32
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  learning_rate: 1.0e-6
  weight_decay: 0.01  # torch's default
  max_grad_norm: null
  clip: 0.2
  kl: 1.0e-3
  epochs: 1
  minibatch: 512
eval:
  every: 20
