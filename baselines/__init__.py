"""GRPO, PPO and Evolving-RL on TRL, for `esopt train method=grpo|ppo|evolving_rl`. docs/baselines.md is the manual.

This folder is installed as esopt_baselines, so its imports are relative.
"""
