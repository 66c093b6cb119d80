"""Installs as users do, into a new environment that borrows only the dependencies of this one."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, command

pytestmark = pytest.mark.slow


def call(*words, **options):
    return subprocess.run(words, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call(
            "git",
            "-c",
            "user.name=Test",
            "-c",
            "user.email=test@localhost",
            *words,
            cwd=tmp_path / "source",
        )
    return tmp_path / "source"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installed_copy_is_whole_and_runs_from_an_empty_folder(source, tmp_path, form):
    if form == "wheel":  # By way of the source distribution.
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    requirement = next(tmp_path.glob("*.whl")) if form == "wheel" else f"git+file://{source}"
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    call(sys.executable, "-m", "pip", "install", *offline, requirement)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "cba_lightning",
    }
    # A plain path entry: this environment's editable install is a .pth file, which it does not run.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def files(folder):
        found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder) for path in found if path.is_file()}

    expected = files(source / "cba_lightning") | {"conf" / file for file in files(source / "conf")}
    assert files(site / "cba_lightning") == expected
    assert str(site) in call(python, "-c", "import cba_lightning; print(cba_lightning.__file__)")
    assert "ACC" in command("data=digits", "method=der_cba", python=python).stdout
    call(python, site / "bin/cba-lightning", "report", "runs")
    assert Path("report/index.html").exists()
