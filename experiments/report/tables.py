"""The estimators' defaults: against boosted trees, on few rows, on the UCI sets and on series."""

from statistics import geometric_mean

from experiments.report.markdown import Results, number, percent, source, table

_METHODS = ("pyrobcnn", "LightGBM", "CatBoost")
_GROUPS = {"main": "the first group", "unseen": "the second group"}


def _against_trees(results: Results, task: str) -> str:
    """The ratio is to the better of the two peers for regression, and to CatBoost for classes."""
    regresses, rows = task == "regression", []
    for group, words in _GROUPS.items():
        ratios = []
        for name, r in results["tables"][group].items():
            if r["task"] != task:
                continue
            runs = [r["methods"][method] for method in _METHODS]
            scores = [run["score"] for run in runs]
            ratios.append(scores[0] / (min(scores[1:]) if regresses else scores[2]))
            cells = [f"{score:,.0f}" if score >= 1000 else f"{score:#.3g}".rstrip(".") for score in scores]
            cells[scores.index(min(scores))] = f"**{cells[scores.index(min(scores))]}**"
            coverage = [" / ".join(percent(run["coverage"], 1) for run in runs)] if regresses else []
            seconds = " / ".join(number(run["seconds"], 0) for run in runs)
            size = f"{r['rows']:,} × {r['inputs']}"
            rows.append([name, size, *cells, number(ratios[-1], 2), *coverage, seconds])
        rows.append([f"*Geometric mean of {words}*", "", "", "", "", f"*{geometric_mean(ratios):.3f}*"])
    first, ratio = ("CRPS", "Over the better") if regresses else ("NLL", "Over CatBoost")
    header = [first, "Training size", *_METHODS, ratio, *["95% coverage, %"] * regresses, "CPU seconds"]
    return table(header, rows)


def trees_regression(results: Results) -> str:
    return _against_trees(results, "regression")


def trees_classification(results: Results) -> str:
    return _against_trees(results, "classification")


def few_rows(results: Results) -> str:
    rows = [
        [name, percent(r["coverage"], 0), f"{r['rmse']:.3g}", f"{r['lasso_rmse']:.3g}"]
        for name, r in results["tables"]["few_rows"].items()
    ]
    return table(["", "95% coverage, %", "RMSE", "A lasso's RMSE"], rows) + source(results, "tables")


def uci(results: Results) -> str:
    rows = []
    for name, r in results["uci"]["sets"].items():
        ours, theirs = r["auto"], r["published"]
        score = number(ours["log_likelihood"][0], 3)
        wins = ours["log_likelihood"][0] >= theirs["log_likelihood"]
        scores = [f"**{score}**" if wins else score, number(theirs["log_likelihood"], 3)]
        errors = [f"{ours['rmse'][0]:.3g}", f"{theirs['rmse']:.3g}"]
        mix = ", ".join(f"{member} {share:.0%}" for member, share in ours["weights"].items())
        rows.append(
            [name, *scores, *errors, percent(ours["coverage"][0], 0), number(ours["seconds"][0], 0), mix]
        )
    header = ["", "Log-likelihood", "Gal's", "RMSE", "Gal's", "95% coverage, %", "Seconds", "Mean shares"]
    return table(header, rows) + source(results, "uci")


def uci_gps(results: Results) -> str:
    def cell(r: dict) -> str:
        if "refused" in r:
            return "too large"
        likelihood, coverage = number(r["log_likelihood"][0], 2), percent(r["coverage"][0], 0)
        return f"{likelihood}, {r['rmse'][0]:.3g}, {coverage}%, {r['seconds'][0]:.0f} s"

    rows = [[name, cell(r["exact"]), cell(r["fvssgp"])] for name, r in results["uci_gps"]["sets"].items()]
    header = ["Log-likelihood, RMSE, 95% coverage, time", "`exact`", "`fvssgp`"]
    return table(header, rows) + source(results, "uci_gps")


def forecasts(results: Results) -> str:
    """Each cell of a method has its loss over AutoETS's, its coverage and its CPU seconds."""
    sets = results["forecasts"]["sets"]
    methods = list(next(iter(sets.values()))["methods"])
    ratios: dict[str, list[float]] = {method: [] for method in methods}
    rows = []
    for name, r in sets.items():
        runs = r["methods"]
        cells = []
        for method, run in runs.items():
            ratio = run["loss"] / runs["AutoETS"]["loss"]
            ratios[method] += [ratio] * name.startswith("M3")
            is_best = run["loss"] == min(other["loss"] for other in runs.values())
            loss = f"**{ratio:.3f}**" if is_best else f"{ratio:.3f}"
            cells.append(f"{loss}, {percent(run['coverage'], 1)}%, {run['seconds']:.0f} s")
        rows.append(
            [f"{name} ({r['series']:,})", *cells, percent(runs["pyrobcnn"]["coverage_of_sums_over_time"], 1)]
        )
    rows.append(["*Geometric mean of M3*", *(f"*{geometric_mean(own):.3f}*" for own in ratios.values())])
    rows += [
        [f"RMSE, {name}", *(f"{run['rmse']:,.0f}" for run in r["methods"].values())]
        for name, r in sets.items()
    ]
    header = ["Loss, 95% coverage, CPU time", *methods, "Our coverage of each series' sum, %"]
    return "\n\n".join([table(header, rows), _other_forecasts(results["forecasts"])]) + source(
        results, "forecasts"
    )


def _other_forecasts(result: dict) -> str:
    totals = result["totals"]
    births = result["births"]
    costs = [
        [name, f"{r['seconds']:.0f}", f"{r['megabytes']:,.0f}", percent(r["coverage"], 1)]
        for name, r in result["costs"].items()
    ]
    return (
        "Forecast at the start of each year from 2008 to 2014, the 95% intervals of Texas's monthly totals "
        f"hold {percent(totals['joint'], 0)}% of them.\nWith the cities drawn independently, they would hold "
        f"{percent(totals['independent'], 0)}%. Daily births in the US in 1988, from the three years before\n"
        f"and a flag for holidays, have an RMSE of {births['rmse']:.0f}, where the value 364 days earlier "
        f"has {births['naive_rmse']:.0f}.\n\n"
        + table(
            ["Made-up series × rows", "CPU seconds to fit and forecast", "Peak MB", "95% coverage, %"], costs
        )
    )


TABLES = {
    make.__name__: make
    for make in (trees_regression, trees_classification, few_rows, uci, uci_gps, forecasts)
}
