# @package _global_
# PPO in Table 1 of the paper, which states only its sampling and at most 500 steps. The rest is GRPO-B's, or ours.
defaults:
  - sudoku_grpo_b
  - _self_
method: ppo
rl:
  generations: 500
ppo:
  gamma: 0.99
  gae_lambda: 0.9
  critic_learning_rate: 1.0e-5
