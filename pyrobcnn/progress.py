"""Progress bars, on standard error."""

import os

from tqdm.auto import tqdm


def progress_bar(
    name: str,
    total: int | None = None,
    *,
    shown: bool = True,
    unit: str = "step",
    initial: int = 0,
    brief: bool = False,
) -> tqdm:
    """It stays out of logs that are not terminals.

    A `brief` one appears only after a few seconds, and then goes.
    """
    hidden = not shown or os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
    timing = {"delay": 3, "leave": False} if brief else {}
    return tqdm(
        desc=name, total=total, unit=unit, unit_scale=brief, initial=initial, disable=hidden or None, **timing
    )
