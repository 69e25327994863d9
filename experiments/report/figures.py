"""The curves of the convnet experiments."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from experiments.report.markdown import Results
from experiments.report.talk import SETS, with_draws

COLOURS = {"lenet-none": "C7", "lenet-ip": "C1", "lenet-all": "C0"}


def every_figure(results: Results) -> Iterator[tuple[str, Figure]]:
    for suffix in ("", "_paper"):
        for name in (f"lenet{suffix}", f"small_sets{suffix}"):
            if name in results:
                yield name, training_curves(results[name])
        if networks := with_draws(results, suffix):
            yield f"error_by_draws{suffix}", error_by_draws(networks)


def training_curves(result: dict) -> Figure:
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    for ax, (data, variants) in zip(figure.subplots(1, 2), result["sets"].items(), strict=True):
        for name, curve in ((name, r["curve"]) for name, r in variants.items()):
            for kind, label, style in (("standard", "standard", "--"), ("mc", "MC", "-")):
                if name != "lenet-none" or kind == "standard":
                    errors = [100 * error for error in curve[kind]]
                    ax.plot(curve["iterations"], errors, style, color=COLOURS[name], label=f"{name}, {label}")
        title = SETS.get(data, f"{data} of MNIST")
        ax.set(title=f"{title}, {result['preset']} preset", xlabel="iterations", ylabel="test error, %")
        if data != "cifar10":
            ax.set_yscale("log")
            ax.yaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
            ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=5,
        frameon=False,
        fontsize=9,
    )
    return figure


def error_by_draws(networks: dict[str, dict]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for ax, (name, r) in zip(
        figure.subplots(1, len(networks), squeeze=False)[0], networks.items(), strict=True
    ):
        errors = r["error_by_draws"]
        ax.plot(
            [int(count) for count in errors], [100 * e for e in errors.values()], "o-", label="MC dropout"
        )
        ax.axhline(100 * r["standard"]["error"], color="C1", linestyle="--", label="standard dropout")
        ax.set(title=name, xlabel="T", ylabel="test error, %", xscale="log")
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure
