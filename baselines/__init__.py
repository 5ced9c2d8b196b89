"""GRPO, PPO and Evolving-RL on TRL, for `esopt train method=grpo|ppo|evolving_rl`. docs/baselines.md is the manual."""

from huggingface_hub import constants

# TRL reports every trainer that is built, through the hub's client. That has read its environment by now.
constants.HF_HUB_DISABLE_TELEMETRY = True
