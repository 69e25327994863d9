"""The pieces of a table."""

from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]  # each result file, under its name


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def number(value: float | Sequence[float], digits: int = 3, factor: float = 1) -> str:
    """One value, or a mean and a standard deviation."""
    values = value if isinstance(value, Sequence) else [value]
    return " ± ".join(f"{factor * v:.{digits}f}" for v in values).replace("-", "−")


def percent(value: float | Sequence[float], digits: int = 2) -> str:
    return number(value, digits, factor=100)


def source(results: Results, name: str, command: str | None = None) -> str:
    """Where a table's figures come from, and what its `cpu` preset leaves out."""
    lines = []
    for result in (results[key] for key in (name, f"{name}_paper") if key in results):
        flags = " --preset paper" * (result.get("preset") == "paper") + " --bfloat16" * ("bfloat16" in result)
        call = (command or f"python -m experiments.{name}") + flags
        lines.append(f"`{call}`: {result['hardware']}.")
        if cut := result.get("settings", {}).get("cut"):
            lines.append(f"**Cut from the full recipe:** {cut}.")
    return "\n\n" + ("\n".join(lines) or f"`python -m experiments.{name}`")
