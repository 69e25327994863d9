"""Speed and memory beside the peers. Speed does not depend on the pixels, so the images are random."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import prediction, training
from experiments.harness import Experiment

CASES = {
    "predict lenet-all, 1 image": partial(prediction.lenet, rows=1, rounds=25),
    "predict ResNet-18 with a Bayesian head, 32 images": prediction.resnet_head,
    "predict NIN, 4 images": prediction.nin,
    "predict mean-field LeNet, 128 images": prediction.mean_field,
    "predict_by_moments on lenet-all, 256 images": prediction.by_moments,
    "predict 1 row from an exact GP on 4,000": prediction.exact_row,
    "memory of predict": prediction.memory,
    "fit lenet-all": training.lenet,
    "fit mean-field LeNet": partial(training.lenet, mean_field=True),
    "fit NIN": training.nin,
    "fit a small MLP": training.mlp,
    "predict lenet-all, 512 images": partial(prediction.lenet, rows=512, rounds=3),
}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("speed", __doc__, argv, results=Path(__file__).parent / "results")
    run.name += "_" + run.device.partition(":")[0]
    run.runs /= run.name
    run.save({"cases": {name: run.part(name, partial(case, run)) for name, case in CASES.items()}})


if __name__ == "__main__":
    main()
