# @package _global_
# Evolving-RL's Mind2Web run. Give task.train and task.eval. The ES settings are ours, and untuned.
defaults:
  - alfworld
  - _self_
task:
  env: experiments.evolving_rl.mind2web:Mind2Web
rl:
  generations: 150
  top_p: 0.85
evolving:
  extractor_weight: 0.1
  entropy_penalty: 0.0
  sample: turn
es:
  generations: 150
sampling:
  max_tokens: 4096
