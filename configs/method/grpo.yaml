_target_: baselines.trainer.GRPOTrainer
