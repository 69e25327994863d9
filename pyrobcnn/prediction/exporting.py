"""`export`: record one row's prediction, and check the file against the prediction itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from pyrobcnn import checks, rows
from pyrobcnn.export.recording import recorded, refusal
from pyrobcnn.latent import Request
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.blocks import BlockPredictor, Job
from pyrobcnn.prediction.conformal import threshold
from pyrobcnn.prediction.imputation import NUM_IMPUTATIONS, Imputed, Imputer
from pyrobcnn.prediction.inputs import input_blocks
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.storage.atomic import PathLike, atomic_path

_CHECKED_ROWS = 8


@torch.no_grad()
def export(
    predictor: BlockPredictor, path: PathLike, x: Raw, num_samples: int | None, seed: int, level: float | None
) -> None:
    """Write the ONNX file of a predictor on the CPU. The arguments are those of `Predictor.export`."""
    checks.installed("onnx", "onnx", "onnxruntime", "onnxscript", needed_by="Exporting")
    from pyrobcnn.export import graph  # ONNX is an extra, and slow to import

    if Path(path).is_file() and Path(path).suffix.lower() != ".onnx":
        raise ValueError(f"{path} exists, and may be the model itself. Give a name that ends in .onnx.")
    limit = None
    if predictor.conformal is not None and level is not None:
        limit = threshold(predictor.conformal, level)
        _, num_samples, seed = predictor.conformal
    job = Job(Request(num_samples, seed), predictor.calibration)
    example = _example(predictor, x)
    reference = predictor._predict_rows(example, job)

    inputs = _named(example, "x")
    row = {name: values[0].clone() for name, values in inputs.items()}
    unchecked = replace(job, checks_values=False)

    def graph_of(predict: Callable[[Inputs], Prediction]) -> fx.GraphModule:
        def outputs() -> list[Tensor]:
            parts = iter(row.values())
            prediction = predict(rows.each(lambda _: next(parts)[None], example))
            return [values[0] for values in prediction.exported(level, limit).values()]

        return recorded(outputs, list(row.values()))

    with progress_bar("export", 3, unit="stage", brief=True) as bar:
        module = graph_of(lambda one: predictor._with_novelty(one, unchecked))
        special = None
        if (imputer := predictor.imputer) is not None:
            has_unknowns = recorded(lambda: [imputer.unknown(row["x"][None]).any()], [row["x"]])
            imputing = graph_of(lambda one: predictor._over_imputations(_imputed(imputer, one), unchecked))
            special = graph.Special(has_unknowns, imputing)
        bar.update()
        expected = reference.exported(level, limit)  # by now, recording has refused what ONNX lacks
        about = {} if predictor.encoder is None else predictor.encoder.described()
        contents = graph.over_rows(module, row, list(expected), about, special).SerializeToString()
        bar.update()
        _check(expected, graph.run(contents, inputs))
    with atomic_path(path) as scratch:
        scratch.write_bytes(contents)


def _example(predictor: BlockPredictor, x: Raw) -> Inputs:
    """The rows to check the file on. A table gets one more, with an unknown cell."""
    first_block = next(input_blocks(predictor.encoded(x)))
    example = rows.each(Tensor.cpu, rows.take(first_block, slice(_CHECKED_ROWS)))
    if predictor.imputer is None:
        return example
    table = rows.single(example, "A table").double()
    return torch.cat([table, table[:1].index_fill(1, predictor.imputer.starts[:1], torch.nan)])


def _imputed(imputer: Imputer, one_row: Inputs) -> Imputed:
    imputations = imputer.imputations(rows.single(one_row, "A table"))
    return Imputed(torch.empty(0), imputations, torch.arange(NUM_IMPUTATIONS)[:, None])


def _check(expected: Mapping[str, Tensor], results: Sequence[NDArray]) -> None:
    for (name, wanted), found in zip(expected.items(), results, strict=True):
        size = float(wanted.double().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(
            torch.from_numpy(found).double(), wanted.double(), 1e-3, 1e-3 * size + 1e-5, True
        ):
            raise refusal(f"in ONNX Runtime, its {name} differs from that of predict")


def _named(x: Inputs, name: str) -> dict[str, Tensor]:
    """A dict's parts keep their keys, and a tuple's are numbered."""
    if isinstance(x, Tensor):
        return {name: x}
    parts = x.items() if isinstance(x, dict) else ((f"{name}{at}", part) for at, part in enumerate(x))
    return {key: tensor for own, part in parts for key, tensor in _named(part, own).items()}
