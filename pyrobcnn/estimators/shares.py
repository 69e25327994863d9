"""An explanation as the kind of table that the user asked about."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pyrobcnn.data.names import NameIndex
from pyrobcnn.data.tables.typed import Frame, is_frame
from pyrobcnn.prediction.explanation import Explanation


def like_inputs(explanation: Explanation, X: object, fitted_names: Sequence[str]) -> Frame | NDArray:
    """The share of each of X's columns, which is 0 if the model does not read it, and then the base.

    Args:
        explanation: Of the rows of X.
        X: A pandas or Polars frame, which the result then is too, or else an array or a file.
        fitted_names: The columns of the frame that the model was fitted on. An array had none.
    """
    keys = [*cast(Frame, X).columns] if is_frame(X) else [*fitted_names] or explanation.columns
    positions = [*range(len(explanation.columns))]
    if fitted_names:
        index = NameIndex([str(key).strip() for key in keys])
        positions = [index.find(name) for name in explanation.columns]
    base_name = "base"
    while base_name in keys:
        base_name += "_"

    names = []
    parts = []
    for suffix, (shares, base) in explanation.by_target().items():
        part = np.zeros((len(base), len(keys) + 1))
        part[:, positions] = shares.numpy()
        part[:, -1] = base.numpy()
        parts.append(part)
        names += [f"{key}{suffix}" if suffix else key for key in [*keys, base_name]]
    values = np.hstack(parts)

    if not is_frame(X):
        return values
    if not hasattr(X, "iloc"):
        import polars

        return polars.DataFrame(values, schema=names, orient="row")

    import pandas

    return pandas.DataFrame(values, index=cast(pandas.DataFrame, X).index, columns=names)
