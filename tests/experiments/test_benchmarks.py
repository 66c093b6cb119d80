import json
import sys
from pathlib import Path

import pytest

from experiments.benchmarks import __main__ as suite
from experiments.benchmarks import loading, record, timing
from experiments.benchmarks.record import Row

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The suite reads /proc.")


def test_a_group_joins_only_its_own_machines_record_and_shows_a_failure(monkeypatch):
    def rows(scratch, tiny):
        yield Row("a folder", "2 images", 1.5, 0.5)
        raise OSError("The disk is full.")

    file, other = Path("record.json"), {"day": "2020-01-01", "finished": True, "rows": []}
    monkeypatch.setattr(loading, "rows", rows)
    monkeypatch.setattr(record, "FILE", file)
    monkeypatch.setattr(suite.hardware, "keep_freed_memory", lambda: None)
    machine = suite.this_machine(tiny=False)

    file.write_text(json.dumps({"machine": machine | {"threads": 999}, "groups": {"runs": other}}))
    with pytest.raises(SystemExit, match="2"):
        suite.main(["loading"])
    assert list(record.read(file)["groups"]) == ["runs"]

    file.write_text(json.dumps({"machine": machine, "groups": {"runs": other}}))
    with pytest.raises(SystemExit, match="did not finish: loading"):
        suite.main(["loading"])
    assert record.read(file)["groups"]["runs"] == other
    table = record.TABLES["bench_loading"](None)
    assert "| a folder | 2 images | 1.50 s | 500 ms | 3.00 |" in table
    assert "did not finish" in table


@pytest.mark.slow
def test_the_groups_that_reach_into_the_package_run_on_tiny_inputs(tmp_path):
    file, groups = tmp_path / "record.json", ["steps", "scoring", "online", "loading"]
    timing.python("-m", "experiments.benchmarks", *groups, "--tiny", "--output", file)
    stored = record.read(file)["groups"]
    assert [name for name, group in stored.items() if group["finished"] and group["rows"]] == groups
