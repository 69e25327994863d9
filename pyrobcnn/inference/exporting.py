"""`export`: record one row's prediction, and check the file against `predict`."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from pyrobcnn import checks, rows
from pyrobcnn.export.recording import recorded, refusal
from pyrobcnn.inference.conformal import threshold
from pyrobcnn.inference.imputation import NUM_IMPUTATIONS, Imputed
from pyrobcnn.inference.inputs import input_blocks
from pyrobcnn.inference.novelty import NoveltyWarning
from pyrobcnn.inference.raw import Raw
from pyrobcnn.inference.sampling import Request
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import TURN, seeded
from pyrobcnn.storage.atomic import PathLike, atomic_path

if TYPE_CHECKING:
    from pyrobcnn.inference.predictor import Predictor

_CHECKED_ROWS = 8


def export(
    predictor: "Predictor", path: PathLike, x: Raw, num_samples: int | None, seed: int, level: float | None
) -> None:
    checks.installed("onnx", "onnx", "onnxruntime", "onnxscript", needed_by="Exporting")
    from pyrobcnn.export import graph

    if Path(path).is_file() and Path(path).suffix.lower() != ".onnx":
        raise ValueError(f"{path} exists, and may be the model itself. Give a name that ends in .onnx.")
    checks.optional_counts(num_samples=num_samples)
    example = rows.each(Tensor.cpu, rows.take(next(input_blocks(predictor.encoded(x))), slice(_CHECKED_ROWS)))
    limit = None
    if predictor.conformal is not None and level is not None:
        limit = threshold(predictor.conformal, level)
        _, num_samples, seed = predictor.conformal
    if predictor.imputer is not None:  # so that the check meets both kinds of row
        table = rows.single(example, "A table").double()
        example = torch.cat([table, table[:1].index_fill(1, predictor.imputer.starts[:1], torch.nan)])
    if predictor.device.type != "cpu":
        with TURN:
            predictor = copy.deepcopy(predictor).to("cpu")
    with warnings.catch_warnings(action="ignore", category=NoveltyWarning):
        prediction = predictor.predict(example, num_samples, seed=seed, joint=True, progress=False)
    inputs = _named(example, "x")
    row = {name: values[0].clone() for name, values in inputs.items()}

    request = Request(num_samples, seed, checks_values=False)

    def one() -> Inputs:
        parts = iter(row.values())
        return rows.each(lambda _: next(parts)[None], example)

    def graph_of(predict: Callable[[], Prediction]) -> fx.GraphModule:
        with seeded(seed, predictor.device):
            return recorded(
                lambda: [v[0] for v in predict().exported(level, limit).values()], [*row.values()]
            )

    with progress_bar("export", 3, unit="stage", brief=True) as bar:
        module = graph_of(lambda: predictor.with_novelty(one(), 0, request))
        special = None
        if (imputer := predictor.imputer) is not None:
            entries = torch.arange(NUM_IMPUTATIONS)[:, None]
            special = graph.Special(
                recorded(lambda: [imputer.unknown(row["x"][None]).any()], [row["x"]]),
                graph_of(
                    lambda: predictor.pooled(
                        Imputed(torch.empty(0), imputer.imputations(row["x"][None]), entries), request
                    )
                ),
            )
        bar.update()
        expected = prediction.exported(level, limit)
        about = {} if predictor.encoder is None else predictor.encoder.described()
        contents = graph.over_rows(module, row, list(expected), about, special).SerializeToString()
        bar.update()
        _check(expected, graph.run(contents, inputs))
    with atomic_path(path) as scratch:
        scratch.write_bytes(contents)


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
