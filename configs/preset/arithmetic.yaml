# @package _global_
# Arithmetic through the bash tool, for ES or method=grpo: SmolLM2-135M-Instruct learns it in minutes on a CPU.
task:
  name: custom
  env: experiments.math_docvqa.tasks:Arithmetic
  args:
    turns: 2
es:
  population: 16
  generations: 2
  batch: 4
  sigma: 6.0e-3
  sigma_end: ${es.sigma}
  alpha: 9.0e-3
rl:
  group: 8
  generations: 2
  batch: 2  # a quarter of the episodes of ES, for equal FLOPs
  temperature: 0.7
  learning_rate: 1.0e-5
  gradient_checkpointing: false
sampling:
  max_tokens: 34
  temperature: 0.3
  top_p: 1.0
  top_k: 0
  stop: ["Observation:", "Observation from"]
eval:
  episodes: 48
  every: 0
