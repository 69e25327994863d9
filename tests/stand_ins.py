"""Small local copies of what the walk-throughs and scripts would download."""

import itertools
import struct

import numpy as np
from sklearn.datasets import load_digits

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dull", "fine", "film", "plot", "very"]


def write_mnist(root, name="MNIST", rows=100):
    """scikit-learn's digits, enlarged, in MNIST's files."""
    digits, raw = load_digits(), root / name / "raw"
    raw.mkdir(parents=True)
    pixels = np.pad(np.kron(15 * digits.images, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2))).astype(np.uint8)
    for part, some in (("train", slice(rows)), ("t10k", slice(rows, 2 * rows))):
        labels = digits.target[some].astype(np.uint8)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, rows, 28, 28) + pixels[some].tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, rows) + labels.tobytes())


def small_distilbert(**options):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"vocab_size": len(WORDS), "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    return DistilBertForSequenceClassification(DistilBertConfig(**sizes, initializer_range=0.5, **options))


def write_sentiment(root, sentences="dev.tsv"):
    """A folder with the model's name comes before the hub."""
    from transformers import DistilBertTokenizer

    small_distilbert().save_pretrained(root / SENTIMENT_MODEL)
    DistilBertTokenizer({word: code for code, word in enumerate(WORDS)}).save_pretrained(
        root / SENTIMENT_MODEL
    )
    lines = itertools.product((0, 1), range(4), ("film", "plot"))
    (root / sentences).parent.mkdir(exist_ok=True)
    (root / sentences).write_text(
        "".join(f"{'very ' * n}{WORDS[5 + y]} {noun}\t{y}\n" for y, n, noun in lines)
    )
