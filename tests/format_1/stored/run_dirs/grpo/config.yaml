format: 1
run_dir: null
seed: 0
method: grpo
engine: transformers
workers: 1
skill: ''
hook: null
model:
  name: llama
  revision: null
  dtype: auto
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
rl:
  group: 4
  generations: 1
  batch: 3
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  learning_rate: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  clip: 0.2
  kl: 0.001
  epochs: 1
  minibatch: 512
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  keep: evaluated
cluster: null
vllm: {}
