import re

from experiments import contract, tables
from tests.support import ROOT

PAGE = (ROOT / "docs/contract.md").read_text("utf-8")


def test_the_page_is_that_of_the_present_docstrings():
    assert contract.reference() in PAGE, "Run `python -m experiments.publish`."
    assert tables.fill(PAGE, []) == PAGE


def test_it_shows_signatures_defaults_and_meanings_but_nothing_internal():
    text = contract.reference()
    assert "draw(size: int | None = None, augment: bool = True) -> Batch | None" in text
    assert re.search(r"^- `size`: \w", text, flags=re.MULTILINE)
    assert re.search(r"^\| `split: int \\\| None = None` \| \w", text, flags=re.MULTILINE)
    assert not re.search(r"`_buffer|`Buffer.vacate`|`Classifier.folded`", text)
