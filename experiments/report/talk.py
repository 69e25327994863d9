"""The tables of the convnet experiments, beside the talk's own test errors on CIFAR-10."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from experiments.draws import COUNTS
from experiments.report.markdown import Results, number, percent, source, table

# Percent, under standard and under MC dropout.
TALK = {
    "lenet-ip": "23.46 / –",
    "lenet-all": "41.82 / 16.05 ± 0.07",
    "NIN": "10.43 / 10.27 ± 0.05",
    "DSN": "9.37 / 9.32 ± 0.02",
    "Augmented-DSN": "7.95 / 7.71 ± 0.09",
}
SETS = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
ERRORS = ("Error, standard dropout, %", "Error, MC dropout, %")


def by_preset(
    results: Results, name: str, header: Sequence[str], rows: Callable[[Any], Iterable[list]]
) -> str:
    lines = []
    for preset, key in (("cpu", name), ("paper", f"{name}_paper")):
        lines += [[preset, *row] for row in (rows(results[key]) if key in results else [["**not run**"]])]
    return table(["Preset", *header], lines) + source(results, name)


def errors(result: dict) -> list[str]:
    return [percent(result[kind]["error"]) for kind in ("standard", "mc")]


def cifar10_fast(results: Results) -> str:
    def rows(result: dict) -> Iterable[list]:
        for name, r in (("Standard dropout", result["standard"]), ("MC dropout", result["mc"])):
            yield [
                name,
                percent(r["error"]),
                *(
                    f"{number(r[k], 4)} ({number(r['without_temperature'][k])})"
                    for k in ("nll", "calibration_error")
                ),
                percent(r["with_mirror"]["error"]),
                number(result["train_minutes"], 0),
            ]

    header = [
        "",
        "Error, %",
        "NLL",
        "Calibration error",
        "Error with the mirror image, %",
        "Minutes of training",
    ]
    return by_preset(results, "cifar10_fast", header, rows)


def mnist(results: Results) -> str:
    rows = [
        [name, percent(r["error"]), number(r["nll"]), number(r["calibration_error"])]
        for name, r in (
            ("Standard dropout", results["mnist"]["standard"]),
            ("MC, T = 100", results["mnist"]["mc"]),
        )
    ]
    return table(["", "Error, %", "NLL", "Calibration error"], rows) + source(results, "mnist")


def lenet(results: Results) -> str:
    def rows(result: dict) -> Iterable[list]:
        for data, variants in result["sets"].items():
            for name, r in variants.items():
                talk = TALK.get(name, "") if data == "cifar10" else ""
                yield [SETS[data], name, *errors(r), number(r["mc"]["nll"]), talk]

    return by_preset(
        results, "lenet", ["Data", "Network", *ERRORS, "MC NLL", "The talk, standard / MC"], rows
    )


def nin_dsn(results: Results) -> str:
    def rows(result: dict) -> Iterable[list]:
        for name, r in result["networks"].items():
            nlls = f"{number(r['standard']['nll'])} / {number(r['mc']['nll'][0])}"
            mc = r["mc"]["error"] if r["mc"]["error"][1] else r["mc"]["error"][0]
            yield [name, percent(r["standard"]["error"]), percent(mc), nlls, TALK[name]]

    return by_preset(
        results, "nin_dsn", ["Network", *ERRORS, "NLL, standard / MC", "The talk, standard / MC"], rows
    )


def by_draws(results: Results) -> str:
    rows = [
        [f"{name}, {preset}", *(percent(error) for error in errors.values())]
        for preset, suffix in (("cpu", ""), ("paper", "_paper"))
        for name, errors in errors_by_draws(results, suffix).items()
    ]
    return table(["Error, %", *(f"T = {count}" for count in COUNTS)], rows or [["**not run**"]])


def errors_by_draws(results: Results, suffix: str) -> dict[str, dict[str, float]]:
    return {name: r["error_by_draws"] for name, r in with_draws(results, suffix).items()}


def with_draws(results: Results, suffix: str) -> dict[str, dict]:
    """The networks whose error is shown against T."""
    lenets = results.get(f"lenet{suffix}", {}).get("sets", {})
    others = results.get(f"nin_dsn{suffix}", {}).get("networks", {})
    found = {f"lenet-all on {SETS[data]}": variants["lenet-all"] for data, variants in lenets.items()}
    return found | {name: r for name, r in others.items() if name == "Augmented-DSN"}


def small_sets(results: Results) -> str:
    def rows(result: dict) -> Iterable[list]:
        for share, variants in result["sets"].items():
            for name, r in variants.items():
                seen = r["mc_on_training_images"]
                yield [
                    share,
                    name,
                    *errors(r),
                    percent(seen["error"]),
                    *map(number, (r["mc"]["nll"], seen["nll"])),
                ]

    header = ["Of MNIST", "Network", *ERRORS, "MC training error, %", "MC NLL", "MC training NLL"]
    return by_preset(results, "small_sets", header, rows)


def guide_swap(results: Results) -> str:
    def rows(result: dict) -> Iterable[list]:
        for name, r in result["methods"].items():
            plain, scaled = r["plain"], r["with_temperature"]
            yield [
                name,
                percent(plain["error"]),
                *(
                    f"{number(plain[key], 4)} ({number(scaled[key], 4)})"
                    for key in ("nll", "calibration_error")
                ),
                f"{number(plain['auroc'])} ({number(scaled['auroc'])})",
                f"{r['parameters']:,}",
                f"{r['train_seconds']:.0f} / {r['predict_seconds']:.0f}",
            ]

    header = [
        "Guide",
        "Error, %",
        "NLL",
        "Calibration error",
        "AUROC",
        "Numbers held",
        "Seconds to train / predict",
    ]
    return by_preset(results, "guide_swap", header, rows)


def guide_causes(results: Results) -> str:
    rows = [
        [
            name,
            percent(r["error"]),
            number(r["nll"], 4),
            number(r["scaled_nll"], 4),
            number(r["temperature"], 2),
        ]
        for name, r in results["guide_swap"]["causes"].items()
    ]
    return table(
        ["On 5,000 held-out images", "Error, %", "NLL", "NLL with a temperature", "Temperature"], rows
    )


TABLES = {
    make.__name__: make
    for make in (cifar10_fast, mnist, lenet, nin_dsn, by_draws, small_sets, guide_swap, guide_causes)
}
