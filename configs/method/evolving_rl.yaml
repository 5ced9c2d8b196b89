_target_: baselines.evolving.trainer.EvolvingTrainer
