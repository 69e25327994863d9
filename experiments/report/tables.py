"""The estimators' defaults: against their peers, on text, on few rows, on the UCI sets and on series."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from experiments.report.markdown import Results, number, percent, source, table

_TREES = ("LightGBM", "CatBoost")
_METHODS = ("pyrobcnn", *_TREES, "RealMLP")
_GROUPS = {"main": "the first group", "unseen": "the second group", "many_levels": "those with many levels"}
# The task and the groups of each line of the summary.
_SUMMED = {
    "CRPS": ("regression", ["main", "unseen"]),
    "CRPS, with over 500 levels": ("regression", ["many_levels"]),
    "NLL of classes, in the first group": ("classification", ["main"]),
    "NLL of classes, in the second group": ("classification", ["unseen"]),
}


def _tables(results: Results, task: str, groups: Sequence[str]) -> dict[str, dict]:
    return {name: r for group in groups for name, r in results["tables"][group].items() if r["task"] == task}


def _ratio(result: dict, method: str) -> float:
    """The method's score on one table, over the better tree's."""
    runs = result["methods"]
    return runs[method]["score"] / min(runs[tree]["score"] for tree in _TREES)


def _mean_ratio(tables: Iterable[dict], method: str) -> float:
    return geometric_mean(_ratio(result, method) for result in tables)


def peers_summary(results: Results) -> str:
    """RealMLP is compared on the tables that it was run on."""
    rows = []
    for words, (task, groups) in _SUMMED.items():
        tables = _tables(results, task, groups).values()
        shared = [result for result in tables if "RealMLP" in result["methods"]]
        theirs = _mean_ratio(shared, "RealMLP")
        ours = _mean_ratio(shared, "pyrobcnn")
        against_trees = [len(tables), number(_mean_ratio(tables, "pyrobcnn"))]
        rows.append([words, *against_trees, len(shared), number(theirs), number(ours / theirs)])
    of_realmlp = ["Tables with RealMLP", "RealMLP over the better tree", "Ours over RealMLP"]
    return table(["Geometric mean", "Tables", "Ours over the better tree", *of_realmlp], rows)


def _against_peers(results: Results, task: str) -> str:
    regresses = task == "regression"
    rows = []
    for group, words in _GROUPS.items():
        tables = _tables(results, task, [group])
        for name, r in tables.items():
            runs = [r["methods"][method] for method in _METHODS if method in r["methods"]]
            scores = [run["score"] for run in runs]
            cells = [f"{score:,.0f}" if score >= 1000 else f"{score:#.3g}".rstrip(".") for score in scores]
            cells[scores.index(min(scores))] = f"**{cells[scores.index(min(scores))]}**"
            cells += ["not run"] * (len(_METHODS) - len(runs))
            coverage = [" / ".join(percent(run["coverage"], 1) for run in runs)] if regresses else []
            seconds = " / ".join(number(run["seconds"], 0) for run in runs)
            size = f"{r['rows']:,} × {r['columns']}" + f", {r['levels']:,} levels" * (group == "many_levels")
            rows.append([name, size, *cells, number(_ratio(r, "pyrobcnn"), 2), *coverage, seconds])
        if tables:
            mean = _mean_ratio(tables.values(), "pyrobcnn")
            rows.append([f"*Geometric mean of {words}*", *[""] * (1 + len(_METHODS)), f"*{mean:.3f}*"])
    header = ["CRPS" if regresses else "NLL", "Training size", *_METHODS, "Ours over the better tree"]
    return table([*header, *["95% coverage, %"] * regresses, "CPU seconds"], rows)


def trees_regression(results: Results) -> str:
    return _against_peers(results, "regression")


def trees_classification(results: Results) -> str:
    return _against_peers(results, "classification")


def free_text(results: Results) -> str:
    rows = [
        [name, *(f"{percent(run['accuracy'], 1)}, {number(run['nll'])}" for run in r["methods"].values())]
        for name, r in results["free_text"]["sets"].items()
    ]
    methods = next(iter(results["free_text"]["sets"].values()))["methods"]
    return table(["Accuracy in %, and NLL", *methods], rows) + source(results, "free_text")


def entities(results: Results) -> str:
    rows = [
        [
            name,
            f"{r['rows']:,}",
            ", ".join(
                f"{r[kind]['rmse']:,.{0 if r[kind]['rmse'] > 100 else 2}f}" for kind in ("reported", "real")
            ),
            ", ".join(percent(r[kind]["coverage"], 1) for kind in ("reported", "real")),
            percent(r["novel"], 0),
            f"{r['seconds']:.0f}",
            f"{r['megabytes'] / 1000:.1f}",
        ]
        for name, r in results["entities"]["sets"].items()
    ]
    names = ["RMSE: reported, real", "95% coverage, %: reported, real", "Novel, %", "CPU seconds", "Peak GB"]
    return table(["Tested on", "Training rows", *names], rows) + source(results, "entities")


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


_MADE = (
    peers_summary,
    trees_regression,
    trees_classification,
    entities,
    free_text,
    few_rows,
    uci,
    uci_gps,
    forecasts,
)
TABLES = {make.__name__: make for make in _MADE}
