"""Records how unsure each sample model is, in `spread.json`. Run it with the release that wrote the models:

python tests/storage/released/spread.py tests/storage/released/vN
"""

import json
import sys
from pathlib import Path

import torch

from pyrobcnn import load


def spreads(posterior):
    """The uncertainty at the model's own rows, from independent runs, as [runs, values]."""
    runs = []
    for seed in range(12):
        prediction = posterior.predict(posterior.metadata["x"], 200, seed=seed)
        names = ("probs", "mutual_information") if hasattr(prediction, "probs") else ("std", "epistemic_std")
        runs.append(torch.cat([getattr(prediction, name).flatten()[:4].double() for name in names]))
    return torch.stack(runs)


def record(folder):
    found = {}
    for path in sorted(folder.glob("model_*.safetensors")):
        runs = spreads(load(path))
        found[path.stem] = {"mean": runs.mean(0).tolist(), "variance": runs.var(0).tolist()}
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in found.items()]
    (folder / "spread.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
