"""The table of guides against NUTS."""

from experiments.report.markdown import Results, number, percent, source, table


def against_nuts(results: Results) -> str:
    sets = results["against_nuts"]["sets"]
    rows = []
    for method in sets["gap"]["methods"]:
        rows.append([method])
        for r in (one["methods"][method] for one in sets.values()):
            scores = [number(r["distance"]), number(r["log_likelihood"], 2), percent(r["coverage"], 0)]
            rows[-1] += [*scores, number(r["seconds"], 0)]
    columns = ("distance", "log-likelihood", "95% coverage, %", "seconds")
    header = ["", *(f"{name.title()}: {c}" if c == "distance" else c for name in sets for c in columns)]
    r_hats = " and ".join(number(one["largest_r_hat"], 2) for one in sets.values())
    note = f"\n\nOver the four chains of NUTS, the largest R-hat of f at a test row is {r_hats}."
    return table(header, rows) + note + source(results, "against_nuts")


TABLES = {"against_nuts": against_nuts}
