# @package _global_
# Conciseness, as in Table 2 of ES at Scale (arXiv 2509.24372), for method=es and method=grpo.
defaults:
  - countdown
  - _self_
model:
  name: Qwen/Qwen2.5-7B-Instruct
task:
  env: experiments.es_at_scale.conciseness:Conciseness
es:
  generations: 1000
  batch: 2
rl:
  group: 30
  generations: 1000
  batch: 2
  learning_rate: 5.0e-6
  kl: 0.0167
  keep: evaluated
sampling:
  max_tokens: 100
eval:
  every: 200
