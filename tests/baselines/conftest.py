import pytest


@pytest.fixture
def gradients(monkeypatch):
    """For each optimiser step: whose it is, the weights, and their gradients."""
    from esopt_baselines.optimizer import MasterAdamW

    seen, step = [], MasterAdamW.step

    def spy(self):
        weights = {name: weight.detach().clone() for name, weight in self.weights.items()}
        seen.append((self.name, weights, {name: weight.grad.clone() for name, weight in self.weights.items()}))
        return step(self)

    monkeypatch.setattr(MasterAdamW, "step", spy)
    return seen
