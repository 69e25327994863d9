"""The tables of the estimators' defaults: against boosted trees, on few rows, and on the UCI sets."""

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


TABLES = {make.__name__: make for make in (trees_regression, trees_classification, few_rows, uci, uci_gps)}
