"""A forecast's rows as the kind of frame that the user fitted on, with the same columns and types."""

from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyrobcnn.data.tables.typed import Frame, is_frame, to_arrow
from pyrobcnn.estimators.tables.task import Clock, TableTask
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.prediction.future import Future


def template_of(X: object, task: TableTask, posterior: object) -> Frame | None:
    """One row of X for each of the model's series, in its order. None unless X is a frame of series."""
    model = getattr(posterior, "model", None)
    if not is_frame(X) or not isinstance(model, SeriesGP):
        return None
    is_kept = cast(Clock, task.clock).dated & (task.row_weights > 0)
    used = task.of_rows(is_kept).as_series()
    keys = model.columns.keys
    own_keys = used.x.numpy()[:, [*used.encoder.keys]]  # the model's lie elsewhere if there is free text
    _, firsts = np.unique(model.space.panel.find(own_keys, keys), return_index=True)
    return _take(cast(Frame, X), used.rows.numpy()[firsts])


def like_template(template: Frame, future: Future) -> Frame:
    """The template's row of each series, at each of that series' times."""
    frame = _take(template, future.series)
    name = next(name for name in frame.columns if str(name).strip() == future.time_name)
    kind = to_arrow(template[name]).type
    is_date = pa.types.is_timestamp(future.time.type)
    keeps_type = (
        pa.types.is_temporal(kind) if is_date else pa.types.is_integer(kind) or pa.types.is_floating(kind)
    )
    time = future.time.cast(kind, safe=False) if keeps_type else pa.array(future.time_texts())
    if not hasattr(frame, "iloc"):
        import polars

        return cast(polars.DataFrame, frame).with_columns(polars.Series(name, time))

    import pandas

    own = cast(pandas.DataFrame, frame).reset_index(drop=True)
    own[name] = time.to_pandas().astype(own[name].dtype) if keeps_type else time.to_pandas()
    return own


def _take(frame: Frame, rows: NDArray) -> Frame:
    """Of a pandas or a Polars frame."""
    return getattr(frame, "iloc", frame)[rows]  # type: ignore[index, return-value]
