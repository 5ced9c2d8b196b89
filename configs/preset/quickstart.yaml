# @package _global_
# For `clues` on the default model, to which it applies by itself. It is sized for five minutes on two cores.
es:
  population: 16
  generations: 46
  batch: 2
  parameters: matrices
  sigma: 8.0e-3
  sigma_end: ${es.sigma}
  alpha: 1.2e-2
  alpha_decay: 0.9
rl:
  group: 8
  generations: 10
  batch: 2
  learning_rate: 1.0e-5
sampling:
  max_tokens: 4
  temperature: 0.0
eval:
  every: 0
