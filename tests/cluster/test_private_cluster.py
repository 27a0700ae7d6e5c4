"""A slow machine only makes Ray's start slow, and a start that fails says why."""

import contextlib
import re
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.e2e.harness import Command

pytestmark = pytest.mark.e2e

JOB = """
import sys
from pathlib import Path

from slimerl import SlimerlError
from slimerl.cluster.connection import private_cluster

try:
    with private_cluster(cpus=1, gpus=0, log_file=Path(sys.argv[1], "ray.log")):
        import ray

        print("the answer is", ray.get(ray.remote(lambda: 42).remote()))
        (node,) = ray.nodes()
        agents = ["RuntimeEnvAgentPort", "MetricsAgentPort", "MetricsExportPort", "DashboardAgentListenPort"]
        gcs_port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
        print("ports:", gcs_port, *(node[name] for name in agents))
except SlimerlError as error:
    sys.exit(f"error: {error}")
"""


def newborn(job, program):
    """Returns the job's process whose command begins with this program, as soon as it exists."""
    while job.process.poll() is None:
        for process in job.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(word.endswith(program) for word in process.cmdline()[:3]):
                    return process
        time.sleep(0.01)
    pytest.fail(job.output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "seconds"),
    [
        ("dashboard/agent.py", 17),  # Ray would wait 15 s for it
        ("raylet/raylet", 33),  # and 30 s for these
        ("gcs/gcs_server", 33),
    ],
)
def test_a_start_waits_for_a_process_that_gets_no_cpu(tmp_path, program, seconds):
    with Command([sys.executable, "-c", JOB, tmp_path], tmp_path) as job:
        starved = newborn(job, program)
        starved.suspend()
        time.sleep(seconds)
        with contextlib.suppress(psutil.NoSuchProcess):
            starved.resume()
        assert "the answer is 42" in job.finish().output


def test_no_port_that_we_choose_for_ray_is_one_that_linux_gives_out(tmp_path):
    """Another program may have been given such a port before, and bind it while Ray is starting."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    with Command([sys.executable, "-c", JOB, tmp_path], tmp_path) as job:
        output = job.finish().output
    ports = set(map(int, re.search("ports: (.*)", output)[1].split()))
    assert len(ports) == 5
    assert min(ports) > 0
    assert max(ports) < lowest


def test_a_start_that_fails_quotes_the_cause(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if any(word.endswith('dashboard/agent.py') for word in sys.orig_argv[:3]):\n"
        "    print('libgrpc is broken', file=sys.stderr, flush=True)\n"
        "    os._exit(1)\n"
    )
    with Command([sys.executable, "-c", JOB, tmp_path], tmp_path, {"PYTHONPATH": str(tmp_path)}) as job:
        output = job.finish(1).output
    assert "error: the private Ray cluster did not start" in output
    assert "libgrpc is broken" in output
