# @package _global_
# Agentic ESOpt on WebArena-Lite, as in Table 4 of the paper. It needs your own sites and a judge:
# see experiments/webarena/README.md.
model:
  name: Qwen/Qwen3.5-27B
  dtype: bfloat16
task:
  name: custom
  env: experiments.webarena.tasks:WebArena
  args:
    pause: 3
  processes: 32
  timeout: 300
  slow: true
es:
  population: 8
  generations: 70
  batch: 8
  sigma: 1.5e-3
  sigma_end: ${es.sigma}
  alpha: 2.5e-4
  noise: independent
  common_sampling: false
sampling:
  max_tokens: 2048
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  presence_penalty: 1.5
eval:
  every: 10
batch:
  rows: 16  # twice as many episodes are open at once, as in the paper
