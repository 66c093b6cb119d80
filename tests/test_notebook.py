"""docs/notebook.ipynb, run in a real kernel. The assertions are the claims of its text."""

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from cba_lightning import load_result, load_results
from tests.support import ROOT


@pytest.mark.slow
def test_the_notebook_shows_what_it_says_and_an_edited_method_is_trained_anew():
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    # The student runs the method's cell again, first as it is and then with an edit.
    method = cells["method"].source
    for source in (method, method.replace("strength=1.0", "strength=0.0")):
        notebook.cells.append(nbformat.v4.new_code_cell(source))
    NotebookClient(notebook).execute()

    for name in ("confusion", "cba", "offsets", "comparison"):
        assert any("image/png" in output.get("data", {}) for output in cells[name].outputs)
    unchanged, edited = notebook.cells[-2:]
    assert printed(unchanged) == printed(cells["method"])
    assert printed(edited) == printed(cells["train"])

    runs = load_results("runs").sort_values("seed")
    assert runs["method"].value_counts().to_dict() == {"er": 5, "er_cba": 5, "mine": 10}
    er, cba, mine = (
        [load_result(folder) for folder in runs.query(query)["folder"]]
        for query in ("method == 'er'", "method == 'er_cba'", "`method.strength` == 1")
    )
    assert all(a.acc < b.acc < c.acc for a, b, c in zip(er, cba, mine, strict=True))
    assert newest_task(er) > max(newest_task(cba), newest_task(mine))

    without, with_cba = confusion(er), confusion(cba)
    assert without[:8, 8:].sum() > (without.sum() - without.trace()) / 2
    assert with_cba[:8, 8:].sum() < without[:8, 8:].sum()
    for result in cba:
        points = {point["images"]: point for point in result.curves}
        for end in result.task_ends[1:]:
            assert points[end]["cba/offset_new"] > points[end]["cba/offset_old"]


def printed(cell):
    text = "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
    assert text.startswith("Final accuracy")
    return text


def newest_task(results):
    return np.mean([result.accuracy_matrix[-1][-1] for result in results])


def confusion(results):
    return np.sum([result.diagnostics["confusion_matrix"] for result in results], axis=0)
