"""The tables of the benchmarks."""

from experiments.report.markdown import Results, number, percent, source, table


def races(results: Results) -> str:
    parts = []
    for name in sorted(key for key in results if key.startswith("speed_")):
        cases, rows = dict(results[name]["cases"]), []
        memory = cases.pop("memory of predict")
        for case, contenders in sorted(cases.items(), key=lambda item: item[0].startswith("fit")):
            work = [case, f"{contenders['pyrobcnn']['seconds']:.3g}"]
            for peer, r in contenders.items():
                if peer != "pyrobcnn":
                    spread = "–".join(number(end, 1 + (r["ratio"] < 2)) for end in r["range"])
                    rows.append([*work, peer, f"{number(r['ratio'], 1 + (r['ratio'] < 2))} ({spread})"])
                    work = ["", ""]
        parts.append(
            table(["Work", "pyrobcnn, seconds", "Peer", "Its time over pyrobcnn's"], rows)
            + "\n\nThe tensors of `predict` on lenet-all and 120 images peak at "
            f"{memory['megabytes_at_10']:.0f} MB for T = 10, "
            f"and at {memory['megabytes_at_1000']:.0f} MB for T = 1,000."
            + source(results, name, "make benchmark")
        )
    return "\n\n".join(parts)


def adaptive(results: Results) -> str:
    result = results["mnist"]["adaptive"]
    spread = "–".join(map(percent, result["same_labels_range"]))
    rows = [
        [
            "Adaptive",
            number(result["mean_draws"], 1),
            percent(result["error"]),
            f"{percent(result['same_labels'])} ({spread})",
        ],
        [
            "T = 100",
            100,
            percent(results["mnist"]["mc"]["error"]),
            percent(result["same_labels_of_two_full_runs"]),
        ],
    ]
    header = ["MNIST test set", "Mean T", "Error, %", "Same labels as another run at T = 100, %"]
    return table(header, rows) + source(results, "mnist")


TABLES = {make.__name__: make for make in (races, adaptive)}
