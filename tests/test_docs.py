"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests import stand_ins

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}

# What a page would download, at a small size.
STAND_INS = {
    "docs/walkthroughs/active-learning.md": lambda folder: stand_ins.write_mnist(folder / "data"),
    "docs/walkthroughs/transformer.md": stand_ins.write_sentiment,
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run_in_order_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "transformer" in page:
        pytest.importorskip("transformers")  # `make gpu-check` runs this on machines that have no extras
    if "gps" in page:
        pytest.importorskip("botorch")
    if "serving" in page:
        pytest.importorskip("onnxruntime")
    if page in STAND_INS:
        STAND_INS[page](tmp_path)
    exec(compile("\n".join(examples(page)), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[page].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
