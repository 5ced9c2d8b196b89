# @package _global_
# For `clues`, to which it applies by itself. experiments/quickstart/README.md says how these values were chosen.
es:
  population: 16
  generations: 46
  batch: 2
  parameters: matrices
  sigma: 1.1e-2
  sigma_end: ${es.sigma}
  alpha: 2.0e-2
  alpha_decay: 0.9
rl:
  group: 8
  generations: 8
  batch: 2
  learning_rate: 1.0e-4
  minibatch: 24
  kl: 0.0
  gradient_checkpointing: false
sampling:
  max_tokens: 4
  temperature: 0.0
eval:
  every: 0
