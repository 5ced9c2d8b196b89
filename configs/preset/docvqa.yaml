# @package _global_
# DocVQA in Table 3 of the paper, for ES or method=grpo.
defaults:
  - math
  - _self_
task:
  env: experiments.math_docvqa.tasks:DocVQA
  train: runs/math_docvqa/data/docvqa/train.jsonl
  eval: runs/math_docvqa/data/docvqa/docvqa.jsonl
es:
  generations: 40
rl:
  generations: 320  # as many episodes as ES. The paper has 180.
  batch: 4
sampling:
  max_tokens: 512
  max_episode_tokens: 32768
