# @package _global_
# Evolving-RL on a small task in which a skill helps, sized for SmolLM2-135M-Instruct on a CPU. Also for method=grpo|es.
method: evolving_rl
task:
  name: custom
  env: experiments.evolving_rl.doors:Doors
rl:
  group: 4
  generations: 5
  batch: 2
  learning_rate: 1.0e-5
  kl: 0.01
  micro_batch_tokens: 512
  gradient_checkpointing: false
  keep: last
evolving:
  retrieved: 2
  max_tokens: 4
  instructions: 'Note the right color, like this: {"name": "Doors", "description": "It is pink"}'
  prefix: '{"name": "Doors", "description": "It is'
es:
  population: 16
  generations: 5
  batch: 4
  sigma: 5.5e-3
  sigma_end: ${es.sigma}
  alpha: 8.5e-3
sampling:
  max_tokens: 1
  temperature: 0.0
  top_p: 1.0
  top_k: 0
eval:
  every: 0
