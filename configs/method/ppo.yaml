# @package _global_
_target_: esopt_baselines.settings.PPOSettings
method: ppo
