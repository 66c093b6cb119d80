"""A sweep through a real one-node Slurm. `make test-slurm` gives it a network of loopback alone."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from cba_lightning import load_result
from tests.support import PLUGINS, finish, outcome, start, train, wait_for

pytestmark = pytest.mark.slurm

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=sched_interval=5
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


@pytest.fixture
def cluster(monkeypatch):
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.skip("needs a network namespace of its own: run `make test-slurm`")
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        home.chmod(0o755)
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={home}/munge.{suffix}" for option, suffix in files.items()]
        daemons = [subprocess.Popen(["munged", "--foreground", *options])]
        try:
            wait_for((home / "munge.socket").exists, daemons[0], timeout=30)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_for(lambda: "idle" in slurm("sinfo"), daemons[-1], timeout=60)
            yield
        finally:
            slurm("scancel", "--partition=main", "--signal=KILL", "--full")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.mark.usefixtures("cluster")
def test_jobs_requeued_by_hand_and_by_their_time_limit_finish_as_if_unbroken(tiny):
    settings = (*tiny, "method=probed", "cba.enabled=true", "stream.epochs=10")
    limits = (
        "timeout_min=2",
        "signal_delay_s=30",
        "gpus_per_node=null",
        "cpus_per_task=1",
        "mem_gb=2",
    )
    process = start(
        *("-m", "--config-dir", PLUGINS, *settings, "seed=0,1", "hydra/launcher=slurm"),
        *(f"hydra.launcher.{limit}" for limit in limits),
        env={"PROBE_SLEEP": "0.8"},  # 150 steps then outlast the limit.
    )

    def log(task):
        files = Path("runs/.sweeps").glob(f"*/.submitit/*_{task}/*_log.*")
        return "".join(file.read_text() for file in sorted(files))

    wait_for(lambda: "Task 1/3: " in log(0), process)
    slurm("scontrol", "requeue", slurm("squeue", "--noheader", "--format=%F").split()[0] + "_0")
    done = finish(process, timeout=1500)
    assert "2 jobs: 2 done" in done.stdout, done.stdout + done.stderr
    assert "DUE TO JOB REQUEUE" in log(0)
    assert "DUE TO JOB REQUEUE" in log(1)
    assert "Caught signal SIGUSR2" in log(1)
    for seed in (0, 1):
        assert "Resuming from" in log(seed)
        alone = train(*settings, f"seed={seed}", "out=alone", config_dir=PLUGINS)
        assert outcome(load_result(Path("runs", alone.name))) == outcome(alone)
