"""`export`: record one row's prediction, and check the file against `predict`."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.export.recording import recorded, refusal
from pyrobcnn.inference.inputs import input_blocks
from pyrobcnn.inference.novelty import NoveltyWarning
from pyrobcnn.inference.raw import Raw
from pyrobcnn.inference.sampling import Request
from pyrobcnn.messages import warn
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
    if predictor.conformal is not None and level is not None:
        warn("The file's interval is the model's own, and not the conformal one of predict_interval.")
    if predictor.device.type != "cpu":
        with TURN:
            predictor = copy.deepcopy(predictor).to("cpu")
    with warnings.catch_warnings(action="ignore", category=NoveltyWarning):
        prediction = predictor.predict(example, num_samples, seed=seed, joint=True, progress=False)
    inputs = _named(example, "x")
    row = {name: values[0].clone() for name, values in inputs.items()}

    def of_row() -> list[Tensor]:
        parts, request = iter(row.values()), Request(num_samples, seed, checks_values=False)
        own = predictor.with_novelty(rows.each(lambda _: next(parts)[None], example), 0, request)
        return [values[0] for values in own.exported(level).values()]

    with progress_bar("export", 3, unit="stage", brief=True) as bar:
        with seeded(seed, predictor.device):
            module = recorded(of_row, list(row.values()))
        bar.update()
        expected = prediction.exported(level)
        about = {} if predictor.encoder is None else predictor.encoder.described()
        contents = graph.over_rows(module, row, list(expected), about).SerializeToString()
        bar.update()
        _check(expected, graph.run(contents, inputs))
    with atomic_path(path) as scratch:
        scratch.write_bytes(contents)


def _check(expected: Mapping[str, Tensor], results: Sequence[NDArray]) -> None:
    for (name, wanted), found in zip(expected.items(), results, strict=True):
        size = float(wanted.nan_to_num(0, 0, 0).abs().max())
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
