"""Files that need code of the user's, written only with what version 1 offered.

python -m tests.storage.released.own_code tests/storage/released/vN
"""

import sys
from pathlib import Path

import torch
from pyro.distributions import Normal
from torch import nn

from pyrobcnn import fit
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.models import BayesianNetwork
from pyrobcnn.passes.noise import Noise


class OneScaleGuide(NetworkGuide):
    """The guide of the first release's tutorial."""

    def __init__(self, model):
        super().__init__(model)
        self.log_scale = torch.nn.Parameter(model.anchor - 4)

    def distributions(self):
        scale = self.log_scale.exp()
        return {name: Normal(loc, scale).to_event(loc.ndim) for name, loc in self.mean_weights().items()}

    def prediction_noise(self, x, num_draws, joint):
        return {name: q.sample((num_draws,)) for name, q in self.distributions().items()}, Noise()

    def noisy_layers(self):
        return self.model.layer_names


def net():
    attention = nn.TransformerEncoderLayer(2, 1, 3, 0.3, batch_first=True)
    return nn.Sequential(nn.Linear(2, 2), attention, nn.Flatten(), nn.Linear(6, 1))


GUIDES = {"tutorial": OneScaleGuide, "adopted": BernoulliGuide.from_dropout, "meanfield": MeanFieldGuide}


def write(folder):
    torch.manual_seed(0)
    x, y = torch.randn(8, 3, 2), torch.randn(8)
    for name, make_guide in GUIDES.items():
        model = BayesianNetwork(net(), "gaussian")
        posterior = fit(model, make_guide(model), (x, y), epochs=2, seed=0).calibrate(x, y)
        posterior.metadata = {"x": x[:2], "expected": posterior.predict(x[:2], 5, seed=0).tensors()}
        posterior.save(folder / f"own_{name}.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
