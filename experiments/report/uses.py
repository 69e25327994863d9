"""The tables of what people use a Bayesian convnet for."""

from collections.abc import Iterable

from experiments.report.markdown import Results, number, percent, source, table
from experiments.report.talk import by_preset


def photographs(results: Results) -> str:
    rows = [
        [
            r["data"],
            f"`{r['arch']}`",
            percent(1 - r["test"]["error"], 1),
            number(r["test"]["nll"]),
            round(r["seconds"]),
        ]
        for r in results["photographs"]["cases"]
    ]
    return table(["Training images", "`--arch`", "Accuracy, %", "NLL", "CPU seconds"], rows) + source(
        results, "photographs"
    )


def novelty(results: Results) -> str:
    measured = [r for r in results["photographs"]["cases"] if "unfamiliar" in r]
    cases = {f"{r['data']}, under `{r['arch']}`": r["unfamiliar"] for r in measured}
    cases["CIFAR-10, under `FastNet`"] = results["cifar10_fast"]["unfamiliar"]
    rows = [
        [
            familiar,
            name,
            *(number(r[key]) for key in ("novelty", "softmax", "entropy", "mutual_information")),
            " / ".join(percent(share, 0) for share in r["flagged"]),
        ]
        for familiar, others in cases.items()
        for name, r in others.items()
    ]
    header = ["Trained on", "Against", "Novelty", "1 − confidence", "Entropy", "Mutual information"]
    return table([*header, "Above 1, familiar / not, %"], rows)


def laplace(results: Results) -> str:
    rows = [
        [
            network,
            name,
            percent(r["error"]),
            number(r["nll"], 4),
            number(r["calibration_error"], 4),
            *(
                [percent(r["same_labels"]), " / ".join(number(s, 1) for s in r["seconds"])]
                if "seconds" in r
                else []
            ),
        ]
        for network, methods in results["laplace"]["networks"].items()
        for name, r in methods.items()
    ]
    header = ["Network", "Method", "Error, %", "NLL", "Calibration error", "Same labels, %"]
    return table([*header, "CPU seconds to fit / predict"], rows) + source(
        results, "laplace", "python -m benchmarks.laplace"
    )


def camvid(results: Results) -> str:
    def rows(result: dict) -> Iterable[list]:
        for name, r in (("Standard dropout", result["standard"]), ("MC dropout", result["mc"])):
            yield [
                name,
                percent(r["mean_iou"], 1),
                *(
                    f"{number(r[key])} ({number(r['with_temperature'][key])})"
                    for key in ("nll", "calibration_error")
                ),
                " / ".join(percent(accuracy, 1) for accuracy in r["accuracy_of_kept"].values()),
                number(result["train_minutes"], 0),
            ]

    header = ["", "Mean IoU, %", "NLL", "Calibration error", "Accuracy on the surest 100 / 90 / 75 / 50%, %"]
    return by_preset(results, "camvid", [*header, "Minutes of training"], rows)


def camvid_memory(results: Results) -> str:
    peaks = results["camvid"]["megabytes"]
    return table(
        ["One image", *peaks], [["Peak of its tensors, MB", *(f"{peak:,.0f}" for peak in peaks.values())]]
    )


def sst2(results: Results) -> str:
    rows = [
        [
            name,
            r["draws"],
            percent(r["plain"]["error"], 1),
            *(
                f"{number(r['plain'][k])} ({number(r['with_temperature'][k])})"
                for k in ("nll", "calibration_error")
            ),
            number(r["auroc_of_errors"]),
            round(r["predict_seconds"]),
        ]
        for name, r in results["sst2"]["methods"].items()
    ]
    header = [
        "",
        "T",
        "Error, %",
        "NLL",
        "Calibration error",
        "AUROC of its errors",
        "CPU seconds to predict",
    ]
    return table(header, rows) + source(results, "sst2")


def active_learning(results: Results) -> str:
    methods = results["active_learning"]["methods"]
    tables = []
    for case, step in (("MNIST", 1), ("Repeated MNIST", 2)):
        curves = {name: cases[case] for name, cases in methods.items() if case in cases}
        rows = [
            [name, *(percent(pair, 1) for pair in list(zip(r["accuracy"], r["std"], strict=True))[::step])]
            for name, r in curves.items()
        ]
        counts = curves["random choice"]["labels"][::step]
        tables.append(table([f"Accuracy on {case}, %", *(f"{n} labels" for n in counts)], rows))
    return "\n\n".join(tables) + source(results, "active_learning")


TABLES = {
    make.__name__: make
    for make in (photographs, novelty, laplace, camvid, camvid_memory, sst2, active_learning)
}
