# @package _global_
# Countdown, as in Table 1 of ES at Scale (arXiv 2509.24372). With method=grpo it is that table's GRPO-v.
model:
  name: Qwen/Qwen2.5-3B-Instruct
  dtype: bfloat16
task:
  name: custom
  env: experiments.es_at_scale.countdown:Countdown
es:
  population: 30
  generations: 500
  batch: 200  # the whole training set
  sigma: 1.0e-3
  sigma_end: ${es.sigma}
  alpha: 5.0e-4
  noise: independent
rl:
  group: 8
  generations: 367  # as many episodes as ES, rounded up
  batch: 1024
  minibatch: 2048  # not stated in the paper
  learning_rate: 1.0e-6
  kl: 1.0e-3
  keep: last
sampling:
  max_tokens: 1024
  temperature: 0.0
eval:
  every: 100
