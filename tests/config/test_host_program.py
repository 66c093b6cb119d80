"""The API, called from a program that uses Hydra for its own settings."""

import subprocess
import sys
from dataclasses import dataclass

import hydra
import pytest
from hydra.core.config_store import ConfigStore

from cba_lightning import UserError, compose

HOST = """
import hydra
from hydra.core.hydra_config import HydraConfig

import cba_lightning


@hydra.main(config_path=".", config_name="config", version_base="1.2")
def main(own):
    result = cba_lightning.run(cba_lightning.compose(*{tiny}, f"seed={{own.trial}}"))
    again = hydra.compose("config", return_hydra_config=True)
    print("host:", result.config["seed"], again.trial, again.hydra.job.name, end=" ")
    print(HydraConfig.get().job.num, hydra.version.getbase())


main()
"""


@dataclass
class HostSettings:
    trial: int = 7


@pytest.fixture
def host(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store(name="config", node=HostSettings)
    with hydra.initialize(version_base="1.3"):
        yield


@pytest.fixture
def alone():
    return compose("method=der_cba")


def test_each_keeps_its_own_settings_of_the_same_name(alone, host):
    assert compose("method=der_cba") == alone
    assert hydra.compose("config") == {"trial": 7}


def test_a_refusal_leaves_the_host_as_it_was(host):
    with pytest.raises(UserError, match=r"Did you mean buffer\?"):
        compose("bufer=5")
    assert hydra.compose("config") == {"trial": 7}


@pytest.mark.slow
def test_runs_inside_the_hosts_sweep(tiny, tmp_path):
    (tmp_path / "config.yaml").write_text("trial: 7\n")
    (tmp_path / "study.py").write_text(HOST.format(tiny=tiny))
    command = [sys.executable, tmp_path / "study.py", "-m", "trial=3,4"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("host:")]
    assert lines == ["host: 3 7 study 0 1.2", "host: 4 7 study 1 1.2"]
