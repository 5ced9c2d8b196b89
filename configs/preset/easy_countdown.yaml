# @package _global_
# Countdown cut down to sums of two numbers, which SmolLM2-135M learns on a CPU, with method=es or method=grpo.
task:
  name: custom
  env: experiments.es_at_scale.countdown:EasyCountdown
es:
  population: 12
  generations: 24
  batch: 4
  sigma: 5.0e-3
  sigma_end: ${es.sigma}
  alpha: 1.0e-2
rl:
  group: 4
  generations: 6
  batch: 4
  learning_rate: 1.0e-5
  gradient_checkpointing: false
  keep: last
sampling:
  max_tokens: 7
  temperature: 0.0
eval:
  every: 8
