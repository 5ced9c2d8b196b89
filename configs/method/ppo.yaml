_target_: baselines.trainer.PPOTrainer
