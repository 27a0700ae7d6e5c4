"""scripts/slurm.sh under a real Slurm, whose two nodes are network namespaces of this machine."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time

import pytest

from slimerl.cluster import reaper
from tests.e2e.harness import GAP, QUIET, ROOT, assert_each_prompt_once, dumping, grpo
from tests.e2e.namespaces import HEAD, OTHER, inside, two_hosts

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip")
pytestmark = [
    pytest.mark.e2e,
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)), reason="needs root and Slurm"
    ),
]

SETTINGS = """
ClusterName=test
SlurmctldHost={host}({head})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=2
MailProg=/bin/true
NodeName=first NodeHostname=first NodeAddr={head} CPUs=2
NodeName=second NodeHostname=second NodeAddr={other} CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def slurm(tmp_path):
    """Runs one of Slurm's commands, and returns what it prints."""
    (folder := tmp_path / "slurm").mkdir()
    settings = SETTINGS.format(host=socket.gethostname(), head=HEAD, other=OTHER, folder=folder)
    (folder / "slurm.conf").write_text(settings)
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would ask cloud metadata addresses
    variables = os.environ | QUIET | {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(folder)}
    variables |= {"PYTHON": sys.executable, "OUT": str(tmp_path / "run"), "RAY_enable_worker_prestart": "0"}
    munge = [f"--{name}={folder / file}" for name, file in (("socket", "munge"), ("key-file", "key"))]
    munge += [f"--{name}-file={folder / name}" for name in ("pid", "seed")]
    with two_hosts() as (head, other), contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for host, daemon in (
            (head, ["munged", "--foreground", "--force", *munge]),
            (head, ["slurmctld", "-D"]),
            (head, ["slurmd", "-D", "-N", "first"]),
            (other, ["slurmd", "-D", "-N", "second"]),
        ):
            stack.callback(
                reaper.stop, reaper.start([*inside(host), *daemon], env=variables, stdout=log, stderr=log)
            )
            until((folder / "munge").exists)

        def run(words):
            command = [*inside(head), *shlex.split(words)]
            return subprocess.check_output(command, env=variables, cwd=ROOT, text=True, timeout=60).strip()

        yield run


@pytest.mark.timeout(900)
def test_a_job_saves_near_its_time_limit_and_resumes_when_requeued(slurm, tiny_model, tmp_path):
    (output := tmp_path / "job.log").touch()
    flags = (
        f"{grpo(tiny_model(), tmp_path, 1000)} {dumping(tmp_path)} --device cpu --num-gpus-per-node 1 "
        "--actor-num-nodes 2 --actor-num-gpus-per-node 1 --rollout-num-gpus 1"
    )
    job = slurm(f"sbatch --parsable --nodes 2 --time 60 --output {output} scripts/slurm.sh train {flags}")

    def printed(pattern):
        assert slurm("squeue --noheader") or re.search(pattern, output.read_text()), output.read_text()
        return re.search(pattern, output.read_text())

    until(lambda: printed(r"step +2/"))
    slurm(f"scontrol update job {job} TimeLimit=15")  # which is within the signal's lead
    until(lambda: printed("requeuing"))
    slurm(f"scontrol update job {job} TimeLimit=60")
    first = int(printed(r"stopped by SIGTERM after (\d+) rollouts")[1])
    until(lambda: printed(rf"after {first} rollouts\n(?s:.*)step +{first + 2}/"), 400)
    slurm(f"scancel --batch --signal TERM {job}")
    until(lambda: not slurm("squeue --noheader"))

    assert output.read_text().count("requeuing") == 1
    trained = int((tmp_path / "run/checkpoints/latest_checkpointed_iteration.txt").read_text()) + 1
    records = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [each["train/step"] for each in records if GAP in each] == list(range(trained))
    assert max(each.get(GAP, 0) for each in records) < 1e-3
    assert_each_prompt_once(tmp_path, trained)
