format: 2
run_dir: null
seed: 0
method: es
engine: transformers
workers: 1
skill: ''
hook: null
model:
  name: llama
  revision: null
  dtype: bfloat16
  device: cpu
task:
  name: gym
  failure_reward: null
  processes: 1
  timeout: 60.0
  slow: false
  env: letters.py:Letters
  args: {}
  eval_args: {}
  horizon: 100
es:
  population: 4
  generations: 2
  batch: 3
  sigma: 0.05
  sigma_end: null
  alpha: 0.03
  noise: low_rank
  common_sampling: true
  alpha_decay: 0.0
  rank: 1
  focus: 2
  shaping: z_score
  mirrored: true
  anchor: 0.1
  parameters: matrices
  strategy: null
  args: {}
sampling:
  max_tokens: 6
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  min_p: 0.0
  presence_penalty: 0.0
  repetition_penalty: 1.0
  stop: []
  thinking: false
  max_turns: null
  max_episode_tokens: null
  max_context: null
eval:
  episodes: 4
  every: 10
  split: eval
batch:
  rows: 256
  cache_gb: null
  kernels: true
log:
  episodes: 0
  tensorboard: false
cluster: null
vllm: {}
