"""docs/reference.md says which names are public. Each must exist, and be described."""

import re

import griffe

import cba_lightning
from tests.support import ROOT

PAGE = (ROOT / "docs/reference.md").read_text("utf-8")
ENTRIES = re.findall(
    r"^\.\. auto\w+:: cba_lightning\.([\w.]+).*\n(?: +:members:((?:.*,\n)*.*))?", PAGE, re.M
)


def test_the_names_without_a_submodule_are_those_that_the_package_exports():
    assert {path for path, _ in ENTRIES if "." not in path} == set(cba_lightning.__all__)


def test_every_listed_member_and_described_attribute_exists_and_has_a_description():
    package = griffe.load("cba_lightning", search_paths=[ROOT], docstring_parser="google")
    assert len(ENTRIES) == PAGE.count(".. auto")
    for path, members in ENTRIES:
        owner = package[path]
        assert owner.docstring, path
        for name in re.findall(r"\w+", members):
            assert owner.all_members[name].docstring, f"{path}.{name}"
        for section in owner.docstring.parsed:
            if section.kind.value == "attributes":
                assert {entry.name for entry in section.value} <= set(owner.all_members), path
