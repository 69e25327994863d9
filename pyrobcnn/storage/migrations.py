"""Each function brings a file's tree from one format version to the next, in place."""

from typing import cast

from pyrobcnn.storage.tree import Description, Saved


def from_version_1(saved: Saved) -> None:
    """Version 1 did not record who set `num_data`, and its adopted dropout left attention and RNNs alone.

    The command line kept its preprocessing as the whole of the metadata.
    """
    saved["counts_rows"], saved["conformal"], saved["encoder"] = True, None, None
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


MIGRATIONS = (from_version_1,)
