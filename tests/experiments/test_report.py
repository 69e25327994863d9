import pytest

from experiments.report.__main__ import PAGES, TABLES, read_results, rebuilt


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_shows_what_the_result_files_hold(page):
    text = page.read_text("utf-8")
    assert rebuilt(text, read_results()) == text, "Run python -m experiments.report"


def test_every_table_is_in_the_manual():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in TABLES if f"<!-- {name} -->" not in text] == []


def test_a_paper_preset_is_marked_until_it_has_run():
    results = {name: result for name, result in read_results().items() if not name.endswith("_paper")}
    assert "not run" in TABLES["cifar10_fast"](results)
    results["cifar10_fast_paper"] = results["cifar10_fast"] | {"preset": "paper"}
    assert "not run" not in TABLES["cifar10_fast"](results)
