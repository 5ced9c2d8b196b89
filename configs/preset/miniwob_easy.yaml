# @package _global_
# Type a random string and submit it, after one worked episode: for SmolLM2-135M-Instruct, in minutes on a CPU.
task:
  name: custom
  env: experiments.webarena.tasks:MiniWoB
  args:
    tasks: [enter-text-dynamic]
    prompt: brief
    actions: 2
  processes: 1
es:
  population: 16
  generations: 2
  batch: 1
  sigma: 5.5e-3  # these two are the quickstart's
  sigma_end: ${es.sigma}
  alpha: 8.5e-3
sampling:
  max_tokens: 20
  temperature: 0.0
eval:
  episodes: 24
  every: 0
