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


def table_speed(results: Results) -> str:
    def cell(race: dict, scale: float) -> str:
        ours, theirs = (f"{scale * race[who]['seconds']:.3g}" for who in ("pyrobcnn", "LightGBM"))
        return f"{ours} / {theirs} ({1 / race['LightGBM']['ratio']:.1f}×)"

    result = results["table_speed"]
    rows = [
        [
            name,
            cell(r["many"], 1e6 / r["rows"]),
            cell(r["one"], 1e3),
            f"{100 * r['loss']:+.2f}",
            f"{100 * r['spread_error']:.0f}",
        ]
        for name, r in result["tables"].items()
    ]
    header = [
        "Table",
        "Many rows, µs a row",
        "One row, ms",
        "CRPS or NLL lost, %",
        "Error of the epistemic spread, %",
    ]
    memory = result["memory"]
    return (
        table(header, rows)
        + f"\n\nA process that predicts {memory['rows']:,} rows of {memory['table']} in one call, "
        f"and keeps the whole prediction, peaks at {memory['megabytes'] / 1000:.1f} GB, with its imports."
        + source(results, "table_speed", "python -m benchmarks.tables")
    )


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


def moments(results: Results) -> str:
    rows = [
        [
            name,
            percent(r["same_labels"], 1 + (name.startswith("lenet-all"))),
            " / ".join(number(r[way]["nll"]) for way in ("by_moments", "sampled")),
            *(number(r[key], 2) for key in ("rank_correlation", "information_ratio")),
            number(r["speed_up"], 0),
            "{:.2f} ({:.2f}–{:.2f})".format(*r["adaptive_ratio"]),
        ]
        for name, r in results["moments"]["cases"].items()
    ]
    header = [
        "Against T = 100",
        "Same labels, %",
        "NLL, moments / draws",
        "Mutual information: rank correlation",
        "ratio of means",
        "Times as fast",
        "Ratio of means under adaptive T",
    ]
    return table(header, rows) + source(results, "moments")


def onnx(results: Results) -> str:
    def cell(race: dict) -> str:
        milliseconds = 1000 * race["onnx"]["seconds"]
        return f"{number(milliseconds, 2 * (milliseconds < 10))} ({race['onnx']['ratio']:.2g}×)"

    rows = [
        [name, f"{r['megabytes']:.3g}", cell(r["1"]), cell(r["64"])]
        for name, r in results["serving"]["onnx"].items()
    ]
    header = ["T = 100", "File, MB", "1 row, ms (over the time of `predict`)", "64 rows"]
    return table(header, rows) + source(results, "serving", "python -m benchmarks.serving")


def start_up(results: Results) -> str:
    race = results["serving"]["start_up"]
    return (
        f"`pyrobcnn predict` on a small table takes {race['pyrobcnn']['seconds']:.1f} s from "
        f"start to end, which is {1 / race['import torch']['ratio']:.2f} times a bare `import torch`."
    )


def busy(results: Results) -> str:
    rows = [[name, *(number(t, 2) for t in times)] for name, times in results["serving"]["busy"].items()]
    header = ["Seconds for lenet-all on 32 images", "Alone", "Beside one busy process"]
    return table(header, rows) + source(results, "serving", "python -m benchmarks.serving")


TABLES = {make.__name__: make for make in (races, table_speed, adaptive, moments, onnx, start_up, busy)}
