"""What the user can say about a table when the file does not show it."""

from dataclasses import dataclass

from pyrobcnn.messages import option


@dataclass(frozen=True)
class ReadOptions:
    """How a table is written. Whatever is None is worked out from the file.

    Args:
        delimiter: The character between cells, or "tab".
        decimal: The decimal mark, "." or ",".
        encoding: The name of a text encoding, such as "cp1251".
        day_first: Whether 01/02/2024 is in February.
        header: Whether the first row holds the columns' names.
    """

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    day_first: bool | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", r"\t"):  # a real tab is hard to type in a shell
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(option("delimiter") + f" takes one character or 'tab', not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(option("decimal") + f" takes '.' or ',', not {self.decimal!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(option("encoding") + f" takes a name like gbk, not {self.encoding!r}.") from None


AUTOMATIC = ReadOptions()
