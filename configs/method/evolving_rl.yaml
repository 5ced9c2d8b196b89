# @package _global_
_target_: esopt_baselines.settings.EvolvingRLSettings
method: evolving_rl
