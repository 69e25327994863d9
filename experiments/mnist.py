"""lenet-all on the full MNIST, for 6 epochs with the defaults of `fit`: standard against MC dropout."""

from collections.abc import Sequence
from statistics import mean

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, LeNet


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("mnist", __doc__, argv)
    data, epochs, draws = datasets.mnist(run.data), run.size(6, 1), run.size(100, 6)
    model = BayesianNetwork(LeNet(), "categorical", num_data=len(data.x))
    posterior = fit(model, BernoulliGuide(model), data.train, epochs=epochs, **run.fit_options("lenet_all"))
    # Each prediction has its own masks, so even two at T = 100 disagree on a few near-ties.
    full, again = (posterior.predict(data.x_test, draws, seed=run.seed + i) for i in (0, 1))
    adaptive = [posterior.predict(data.x_test, draws, seed=run.seed + i, adaptive=True) for i in range(2, 5)]
    agreements = [(a.labels == f.labels).double().mean().item() for a in adaptive for f in (full, again)]
    results = {
        "standard": scores.summary(posterior.predict_at_mean(data.x_test), data.y_test),
        "mc": scores.summary(full, data.y_test),
        "adaptive": scores.summary(adaptive[0], data.y_test)
        | {
            "mean_draws": mean(a.num_samples.double().mean().item() for a in adaptive),
            "same_labels": mean(agreements),
            "same_labels_range": [min(agreements), max(agreements)],
            "same_labels_of_two_full_runs": (full.labels == again.labels).double().mean().item(),
        },
    }
    print(*(f"{name}: {score}" for name, score in results.items()), sep="\n")
    run.save(results | {"epochs": epochs, "draws": draws, "train_seconds": posterior.history.seconds[-1]})


if __name__ == "__main__":
    main()
