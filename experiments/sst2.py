"""A Hugging Face sentiment classifier as it comes, under MC dropout and Laplace. It needs transformers."""

import time
from collections.abc import Sequence
from functools import partial

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Posterior, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, LaplaceGuide, PointGuide
from pyrobcnn.models import BayesianNetwork

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DRAWS = {"plain": 1, "MC dropout": 20, "Laplace": 100}


def one_method(run: Experiment, method: str) -> dict:
    tokenizer, net = (
        AutoTokenizer.from_pretrained(NAME),
        AutoModelForSequenceClassification.from_pretrained(NAME),
    )

    def collate(items: list[tuple[str, int]]) -> tuple[dict, torch.Tensor]:
        texts, labels = zip(*items, strict=True)
        return dict(tokenizer(list(texts), padding=True, return_tensors="pt")), torch.tensor(labels)

    sentences = datasets.sst2(run.data)
    halves = [sorted(sentences[first::2], key=lambda item: len(item[0])) for first in (0, 1)]  # less padding
    held, test = (DataLoader(half, 64, collate_fn=collate) for half in halves)
    model, y = BayesianNetwork(net, output="logits").to(run.device), [label for _, label in halves[1]]
    if method == "Laplace":
        posterior = fit(model, LaplaceGuide(model, all_layers=False), held, seed=run.seed, device=run.device)
    else:
        posterior = Posterior(
            model, (PointGuide if method == "plain" else BernoulliGuide.from_dropout)(model)
        )
    began = time.process_time()
    draws = posterior.predict(test, DRAWS[method], seed=run.seed, return_samples=True)
    seconds = time.process_time() - began
    temperature = posterior.calibrate(held, num_samples=DRAWS[method]).calibration
    calibrated = model.likelihood.predict(draws.samples / temperature)
    wrong = draws.labels != torch.tensor(y)
    return {
        "plain": scores.summary(draws, y),
        "with_temperature": scores.summary(calibrated, y),
        "auroc_of_errors": scores.auroc(calibrated.entropy[~wrong], calibrated.entropy[wrong]),
        "temperature": temperature,
        "draws": DRAWS[method],
        "predict_seconds": seconds,
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("sst2", __doc__, argv)
    run.save({"methods": {method: run.part(method, partial(one_method, run, method)) for method in DRAWS}})


if __name__ == "__main__":
    main()
