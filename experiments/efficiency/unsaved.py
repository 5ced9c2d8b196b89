"""GRPO and PPO without their saved state, which is not timed and at 4B parameters would fill a disk."""

from pathlib import Path

from baselines.trainer import GRPOTrainer, PPOTrainer


class UnsavedGRPO(GRPOTrainer):
    def check_room(self, memory: int, state: int) -> None:
        super().check_room(memory, 0)

    def save_state(self, folder: Path) -> None:
        """These runs are never resumed."""


class UnsavedPPO(UnsavedGRPO, PPOTrainer):
    pass


TRAINERS = {"grpo": UnsavedGRPO, "ppo": UnsavedPPO}
