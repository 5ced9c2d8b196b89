# @package _global_
# Evolving-RL's ALFWorld run. Give task.train and task.eval. The ES settings are ours, and untuned.
method: evolving_rl
model:
  name: Qwen/Qwen2.5-7B-Instruct
task:
  name: custom
  env: experiments.evolving_rl.alfworld:ALFWorld
rl:
  group: 8
  generations: 75
  batch: 16
  temperature: 1.0
  top_p: 0.9
  learning_rate: 1.0e-6
  weight_decay: 0.1
  clip: 0.1
  kl: 0.01
  minibatch: 1000000  # one step a generation
  keep: last
evolving:
  retrieved: 4
  extractor_weight: 0.2
  solver_weight: 1.0
  entropy_penalty: 0.03
  clip_high: 0.15
  embedder: Qwen/Qwen3-Embedding-4B
  pooling: last
es:
  population: 32
  generations: 75
  batch: 64  # four times the episodes of GRPO, for equal FLOPs
sampling:
  max_tokens: 512
  max_context: 16384
  temperature: 0.0
batch:
  rows: 64  # twice as many games are open at once, and each holds 34 MB of temporary disk
eval:
  every: 0
