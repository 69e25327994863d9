import pytest

from pyrobcnn.data.tables import ReadOptions, read_training_table


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def train(write):
    """Read text as a training table."""

    def train(text, *, target=None, task=None, drop=(), categorical=(), **options):
        choices = {"target": target, "task": task, "drop": drop, "categorical": categorical}
        return read_training_table(write(text), **choices, options=ReadOptions(**options))

    return train


@pytest.fixture
def encode(write):
    """Read text for prediction, and return all of its inputs."""

    def encode(text, encoder, **options):
        return encoder.encode(write(text), ReadOptions(**options)).tolist()

    return encode


@pytest.fixture
def column(train):
    """Read cells as the only input column of a training table."""

    def column(*cells, sep=",", **options):
        rows = [f'"{cell}"{sep}{100 + row}' for row, cell in enumerate(cells)]
        return train("\n".join([f"x{sep}y", *rows]), task="regression", **options)

    return column
