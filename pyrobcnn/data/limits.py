"""Sizes beyond which data is refused."""

MAX_COLUMNS = 20_000
MAX_TRAINING_VALUES = 1_000_000_000  # rows × inputs after encoding: 8 GB
MAX_CLASSES = 10_000
MAX_PIXELS = 80_000_000  # in one image
MAX_SIDE = 1024  # of the images that a network takes


def check_limit(count: int, limit: int, subject: str, things: str, fix: str) -> None:
    """Above the limit, raise a ValueError: "{subject} has {count} {things}, and the limit is …. {fix}"."""
    if count > limit:
        raise ValueError(f"{subject} has {count:,} {things}, and the limit is {limit:,}. {fix}")
