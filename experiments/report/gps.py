"""The tables of the regression experiments."""

from experiments.report.markdown import Results, number, percent, source, table


def solar(results: Results) -> str:
    keys = ("train_rmse", "train_log_likelihood", "test_rmse", "test_log_likelihood")
    rows = [[name, *(number(r[key], 2) for key in keys)] for name, r in results["solar"]["methods"].items()]
    header = ["", "Training RMSE", "Training log-likelihood", "Test RMSE", "Test log-likelihood"]
    return table(header, rows) + source(results, "solar")


def beyond(results: Results) -> str:
    def cell(r: dict, region: str) -> str:
        if f"{region}_coverage" not in r:
            return ""
        return f"{percent(r[f'{region}_coverage'], 0)}%, {number(r[f'{region}_log_likelihood'], 2)}"

    rows = [
        [
            problem,
            method,
            number(r["within_rmse"]),
            *(cell(r, region) for region in ("within", "gap", "beyond")),
            number(r["seconds"], 1),
        ]
        for problem, methods in results["beyond"]["problems"].items()
        for method, r in methods.items()
    ]
    header = ["Problem", "Method", "RMSE within", "Within", "In the gap", "Beyond", "CPU seconds"]
    return table(header, rows) + source(results, "beyond")


def digits(results: Results) -> str:
    def cell(r: dict) -> str:
        return f"{percent(r['error'], 1)}%" + (f", {number(r['nll'])}" if "nll" in r else "")

    splits = results["digits"]["splits"]
    rows = [
        [
            method,
            *(cell(split[method]) for split in splits.values()),
            number(r["seconds"], 0) if "seconds" in r else "",
        ]
        for method, r in splits["known writers"].items()
    ]
    return table(["Error and NLL", *map(str.capitalize, splits), "CPU seconds"], rows) + source(
        results, "digits"
    )


def optimisation(results: Results) -> str:
    result = results["optimisation"]
    rows = []
    for name, r in result["methods"].items():
        best, spread = r["best"]
        honesty = (
            [percent(r["coverage"][0], 0), number(r["log_likelihood"][0], 2)] if "coverage" in r else ["", ""]
        )
        rows.append(
            [name, number([best, spread / result["seeds"] ** 0.5], 2), *honesty, number(r["seconds"][0], 0)]
        )
    header = [
        "",
        f"Best of {result['evaluations']}",
        "95% coverage from 15 rows, %",
        "Log-likelihood",
        "CPU seconds",
    ]
    return table(header, rows) + source(results, "optimisation")


def co2(results: Results) -> str:
    rows = []
    for name, r in results["co2"]["methods"].items():
        periods = ", ".join(number(period, 4) for period in r.get("periods", ()))
        rows.append(
            [name, number(r["rmse"], 2), number(r["log_likelihood"], 2), percent(r["coverage"], 0), periods]
        )
    header = ["", "RMSE, ppm", "Log-likelihood", "95% coverage, %", "Periods found, years"]
    return table(header, rows) + source(results, "co2")


def gp_to_network(results: Results) -> str:
    distances = results["gp_to_network"]["distance_to_gp"]
    rows = [[name, *(number(d, 2) for d in by_width.values())] for name, by_width in distances.items()]
    return table(["Units", *(f"K = {k}" for k in distances["cos"])], rows) + source(results, "gp_to_network")


def large_tables(results: Results) -> str:
    rows = []
    for name, r in results["large_tables"]["sets"].items():
        for method, final in r["final"].items():
            matched = "" if method.startswith("SVGP") else r["seconds_to_match"][method] or "never"
            scores = [number(final[key]) for key in ("rmse", "log_likelihood")]
            matched = matched if isinstance(matched, str) else number(matched, 1)
            rows.append([name, method, number(final["seconds"], 0), *scores, matched])
    header = ["Data", "Method", "Seconds", "RMSE", "Log-likelihood", "Seconds to pass the SVGP"]
    return table(header, rows) + source(results, "large_tables")


def gp_scaling(results: Results) -> str:
    result, cells = results["gp_scaling"], {}
    for step in result["steps"]:
        cells.setdefault((step["rows"], step["features"]), []).append(
            f"{step['seconds']:.2f} s, {step['megabytes']:,.0f} MB"
        )
    whole = result["whole_fit"]
    return (
        table(["N", "K", "fVSSGP", "VSSGP"], [[f"{n:,}", f"{k:,}", *row] for (n, k), row in cells.items()])
        + f"\n\nOne epoch of minibatches over {whole['rows']:,} rows, with K = {whole['features']}, took "
        f"{whole['seconds']:.0f} s and {whole['megabytes']:,.0f} MB, and reached an RMSE of "
        f"{whole['rmse']:.3f} where the noise is 0.1." + source(results, "gp_scaling")
    )


TABLES = {
    make.__name__: make
    for make in (beyond, digits, optimisation, solar, co2, gp_to_network, large_tables, gp_scaling)
}
