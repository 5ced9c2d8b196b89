# @package _global_
# The web agent on MiniWoB++, which needs no sites. Between them these tasks need clicks, typing and a dropdown.
model:
  name: Qwen/Qwen3.5-4B
task:
  name: custom
  env: experiments.webarena.tasks:MiniWoB
  args:
    tasks: [click-button, click-link, choose-list, login-user]
es:
  population: 8
  generations: 70
  batch: 8
  sigma: 1.5e-3
  sigma_end: ${es.sigma}
  alpha: 2.5e-4
sampling:
  max_tokens: 2048
  presence_penalty: 1.5
batch:
  rows: 32  # twice as many tabs are open at once
