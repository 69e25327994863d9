"""LeNets on a quarter and a thirty-second of MNIST, where the Bayesian network should over-fit less."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from experiments import datasets, lenet
from experiments.harness import Experiment


@dataclass(frozen=True)
class Settings:
    training: lenet.Training
    cut: str = ""


PRESETS = {
    "paper": Settings(lenet.Training((20, 50, 500), 64, 100_000)),
    "cpu": Settings(
        lenet.Training((20, 50, 500), 64, 3000, draws=50, **lenet.SHORT_CURVES),
        cut="3,000 iterations for 100,000; T = 50 for 100; "
        "the curves use T = 10 and the first 2,000 test images",
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("small_sets", __doc__, argv, PRESETS)
    full = datasets.mnist(run.data)
    results: dict[str, dict] = {}
    for part in (4, 32):
        rows = max(2, len(full.x) // part)
        data = full._replace(x=full.x[:rows], y=full.y[:rows])
        for variant in ("lenet-ip", "lenet-all"):
            work = partial(lenet.train, run, f"{part}-{variant}", variant, data, run.settings.training)
            results.setdefault(f"1/{part}", {})[variant] = run.part(f"{part}-{variant}", work)
    run.save({"sets": results})


if __name__ == "__main__":
    main()
