# @package _global_
_target_: esopt.Config
method: es
