# @package _global_
# Math in Table 3 of the paper, for ES or method=grpo. `python -m experiments.math_docvqa.data` writes the files.
model:
  name: Qwen/Qwen3.5-4B
  dtype: bfloat16
task:
  name: custom
  env: experiments.math_docvqa.tasks:Math
  train: runs/math_docvqa/data/math/train.jsonl
  eval: runs/math_docvqa/data/math/dapo.jsonl
  slow: true  # a command may take 20 s, and the other episodes should not wait for it
es:
  population: 16
  generations: 25
  batch: 16
  sigma: 1.0e-3
  sigma_end: 5.0e-4
  alpha: 5.0e-4
  noise: independent
  common_sampling: false
rl:
  group: 8
  generations: 40  # as many episodes as ES. The paper has 20.
  batch: 20
  temperature: 1.0
  top_k: 40
  learning_rate: 1.0e-6
  kl: 1.0e-3
  minibatch: 1000000  # one step a generation
sampling:
  max_tokens: 4096
  max_context: 131072
  temperature: 1.0
  top_p: 1.0
  top_k: 40
  presence_penalty: 2.0
  stop: ["Observation:", "Observation from"]  # so that the model cannot write its own
eval:
  every: 10
