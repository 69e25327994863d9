"""Each function brings a file's tree from one format version to the next, in place."""

from typing import cast

import torch
from torch import Tensor

from pyrobcnn.storage.lone_series import as_one_of_many
from pyrobcnn.storage.tree import Description, Saved


def from_version_1(saved: Saved) -> None:
    """Version 1 did not record who set `num_data`, and its adopted dropout left attention and RNNs alone.

    The command line kept its preprocessing as the whole of the metadata.
    """
    saved["counts_rows"] = True
    saved["conformal"] = None
    saved["encoder"] = None
    for kind, key in (("table", "target_unit"), ("images", "format")):
        own = saved["metadata"].get(kind)
        if len(saved["metadata"]) == 1 and isinstance(own, dict) and {key, "classes"} <= own.keys():
            saved["encoder"] = {kind: own}
    guide = saved["description"]["guide"]
    if guide["class"] == "AdoptedDropoutGuide":
        guide["settings"]["inner"] = False
    if "training" in saved:
        identity = saved["training"]["identity"]
        model = cast(list[Description], identity["model or guide"])[0]
        saved["counts_rows"] = model["settings"]["num_data"] == identity["number of rows"]
        saved["training"]["seed"] = cast(int, identity.pop("seed"))
        identity["number of steps in an epoch, from the batch size"] = identity.pop("batch size")


def from_version_2(saved: Saved) -> None:
    """Version 2 read an unknown cell as the median, kept no seed, and had conformal scores that saturated."""
    for member in saved.get("members", []):
        from_version_2(member)
    saved["default_draws"] = None if saved["encoder"] is None else (None, 0)
    saved["imputer"] = None
    if "description" in saved:
        _gps_from_version_2(saved)
    leaf = saved
    while "members" in leaf:
        leaf = leaf["members"][0]
    table = (saved["encoder"] or {}).get("table")
    if table:
        saved["imputer"] = _imputer(cast(list[dict[str, object]], table["columns"]), leaf)
    if "members" not in saved:
        as_one_of_many(saved)
    net = leaf["description"]["model"]["parts"].get("net")
    if saved.get("familiar") is not None and net is not None and net["class"] == "Backbone":
        net["settings"]["by_stages"] = False
    if saved["conformal"] is not None and not _predicts_classes(leaf):
        scores = saved["conformal"][0]
        scores[scores >= 1 - 1e-6] = torch.inf


def _gps_from_version_2(saved: Saved) -> None:
    """Version 2 had no backstop, and an exact GP's outputs shared one weight for each row."""
    best = saved["training"]["best"] if "training" in saved else None
    for learned in (saved, best) if best else (saved,):
        if "q_features.w_loc" in learned["guide"]:
            learned["guide"]["backstop._extra_state"] = {}
        rows = cast(dict[str, Tensor], learned["model"].get("_extra_state", {}))
        if saved["description"]["model"]["class"] in ("ExactGP", "SGPR") and "weights" in rows:
            rows["weights"] = rows["weights"][:, None].expand_as(rows["y"])


def _predicts_classes(saved: Saved) -> bool:
    likelihood = saved["description"]["model"]["parts"].get("likelihood")
    return likelihood is not None and likelihood["class"].startswith(("Categorical", "Binary", "Hinge"))


def _imputer(columns: list[dict[str, object]], saved: Saved) -> tuple[Tensor, ...] | None:
    """Independent columns, from the model's own standardisation. A series' time is marked as required."""
    units = cast(dict[str, Tensor], saved["units"] or saved["model"])
    model = saved["description"]["model"]
    time = model["settings"]["time"] if model["class"] == "SeriesGP" else None
    levels = (torch.arange(65, dtype=torch.float64) + 0.5) / 65
    layout = []
    quantiles = []
    start = 0
    for column in columns:
        num_categories = len(cast(list[str], column.get("categories", [])))
        if start == time:
            column["required"] = True
        elif num_categories:
            shares = units["x_mean"][start : start + num_categories].double()
            codes = torch.searchsorted(shares.cumsum(0), levels * shares.sum())
            quantiles.append(codes.clamp_max(num_categories - 1).double())
        else:
            median = cast(float, column["fill"])
            quantiles.append(median + units["x_scale"][start] * torch.special.ndtri(levels))
        if start != time:
            layout.append((start, num_categories, -1, False))
        start += max(num_categories, 1) + cast(bool, column["indicator"])
    if not layout:
        return None
    loadings = torch.zeros(len(layout), 1, dtype=torch.float64)
    fields = [torch.tensor(field) for field in zip(*layout, strict=True)]
    return *fields, torch.stack(quantiles), loadings


MIGRATIONS = (from_version_1, from_version_2)
