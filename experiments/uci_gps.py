"""The exact GP and fVSSGP on the UCI sets of `experiments.uci`."""

from collections.abc import Sequence

from experiments.harness import Experiment
from experiments.uci import SETS, over_splits


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("uci_gps", __doc__, argv)
    names = run.size(SETS, SETS[:1])
    run.save({"sets": {name: {m: over_splits(run, name, m) for m in ("exact", "fvssgp")} for name in names}})


if __name__ == "__main__":
    main()
