"""Starts slimerl's commands as a user would, and records what they start.

    with train(tmp_path, f"--hf-checkpoint {model} ...") as run:
        run.finish()
    run.series("train/grad_norm")

The session's `engine` fixture is one real `slimerl serve`. Jobs overwrite its weights.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from slimerl.system.network import held_port
from tests.e2e.forking.server import VARIABLE, descendants, forking_variables
from tests.shapes import shape_of

ROOT = Path(__file__).parents[2]
GAP = "train/train_rollout_logprob_abs_diff"
KEY = "a-key-for-the-tests"
HOOKS = "tests.e2e.hooks"
QUIET = {"HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "PASSIVE"}  # spinning threads would starve the others
DEADLINE = 550  # for a busy machine; pytest ends a test at 600 s
ENGINE_PYTHON = os.environ.get("SLIMERL_TEST_ENGINE_PYTHON", sys.executable)  # may have another SGLang
HELD_PORTS = contextlib.ExitStack()


class Command:
    """Under the `forking` fixture, its processes are forks that skip their imports, unless it is `cold`."""

    def __init__(self, argv, folder, env=None, cold=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        variables |= QUIET | (env or {})
        if VARIABLE in variables and not cold:
            variables |= forking_variables(variables)
        with (self.folder / "console.log").open("w") as console:
            self.process = psutil.Popen(
                list(map(str, argv)),
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
                # A shell's background job would inherit an ignored Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.seen, self.words, self.files = set(), set(), set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.look()
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait(30)
        try:
            self.wait_until(lambda: not self.survivors(), 30, alive=False)
        finally:
            for process in self.survivors():
                process.kill()

    def shapes(self):
        jobs = re.split(r"^Plan$", self.output, flags=re.MULTILINE)[1:]
        return [shape_of(job) for job in jobs if re.search(r"^step +\d+/", job, re.MULTILINE)]

    @property
    def output(self):
        return (self.folder / "console.log").read_text()

    def look(self):
        """Notes the descendants, the words of their command lines, and the files that must go with them."""
        with contextlib.suppress(psutil.Error):
            self.seen.update(descendants(self.process))
        for process in self.survivors():
            with contextlib.suppress(psutil.Error, OSError):
                self.words.update(process.cmdline())
                self.files.update(re.findall(r"/dev/shm/\S+", Path(f"/proc/{process.pid}/maps").read_text()))
                with contextlib.suppress(ValueError):
                    self.files.update(os.readlink(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir())

    def survivors(self):
        found = []
        for process in self.seen:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait_until(self, condition, seconds=DEADLINE, alive=True):
        deadline, looked = time.monotonic() + seconds, 0
        while True:
            ended = self.process.poll() is not None
            if result := condition():
                return result
            assert not (alive and ended), f"it ended with {self.process.returncode}:\n{self.output}"
            assert time.monotonic() < deadline, (
                f"not within {seconds} s: {self.survivors()} {self.litter()}\n{self.output}"
            )
            if time.monotonic() - looked > 2:
                self.look()
                looked = time.monotonic()
            time.sleep(0.1)

    def wait_for(self, text, seconds=DEADLINE):
        self.wait_until(lambda: text in self.output, seconds)
        self.look()

    def finish(self, status=0, seconds=DEADLINE):
        """Also checks that nothing of it is left 30 seconds later."""
        self.wait_until(lambda: self.process.poll() is not None, seconds, alive=False)
        assert self.process.returncode == status, self.output
        self.wait_until(lambda: not self.survivors() and not self.litter(), 30, alive=False)
        return self

    def litter(self):
        shared = {file for file in self.files if file.startswith("/dev/shm/")}
        scratch = {word for word in self.words if re.fullmatch(r"/tmp/ray-\w+", word)}
        return [path for path in shared | scratch if os.path.exists(path)]

    def listeners(self):
        """(process, address) for each TCP socket that accepts connections."""
        self.look()
        return [
            (process, connection.laddr)
            for process in [self.process, *self.survivors()]
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        ]

    def records(self, name="metrics"):
        path = self.folder / f"{name}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def series(self, name):
        return [record[name] for record in self.records() if name in record]


def train(folder, flags, script="train.py", env=None, cold=False):
    return Command([sys.executable, script, "--run-dir", folder, *shlex.split(flags)], folder, env, cold)


def trained(folder, flags, status=0, **options):
    with train(folder, flags, **options) as run:
        return run.finish(status)


def slimerl(folder, words, env=None):
    return Command([sys.executable, "-m", "slimerl", *shlex.split(words)], folder, env)


def prompts(path, count=4000):
    rows = ({"input": f"What follows {i}? Be brief.", "label": str(i)} for i in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def grpo(model, folder, rollouts=3):
    """Flags of a small job whose every step moves the weights far."""
    return (
        f"--hf-checkpoint {model} --prompt-data {prompts(folder / 'prompts.jsonl')} --label-key label "
        f"--apply-chat-template --rm-type random --num-rollout {rollouts} --rollout-batch-size 4 "
        "--n-samples-per-prompt 4 --rollout-max-response-len 8 --lr 1e-2 --lr-decay-style constant"
    )


def dumping(folder):
    return f"--save-debug-rollout-data {folder}/{{rollout_id}}.pt"


def dumped(folder, rollouts):
    from slimerl.data.dumps import load_dump

    return [load_dump(folder / f"{rollout_id}.pt") for rollout_id in range(rollouts)]


def assert_each_prompt_once(folder, rollouts):
    """For the flags of `grpo` and `dumping`, within one epoch."""
    labels = sorted(int(sample.label) for samples in dumped(folder, rollouts) for sample in samples)
    assert labels == sorted(list(range(4 * rollouts)) * 4)


def faults(*each):
    """The environment for hooks.strike_engine, from a fault or None for each weight version."""
    return {"FAULTS": json.dumps(dict(enumerate(each)))}


def assert_in_step(run, steps, largest_gap=1e-3):
    assert len(run.series(GAP)) == steps
    assert max(run.series(GAP)) < largest_gap
    assert min(run.series("train/grad_norm")) > 0


def assert_shape(run, shape):
    """test_untried_shapes.py looks for these calls, and launches no shape that one of them names."""
    assert shape in run.shapes()


def free_port():
    """A port that nothing else takes until this process ends, even while its server restarts."""
    return HELD_PORTS.enter_context(held_port())


def request(address, route, body=None, key=None):
    """The status and the text. The status is None if nothing answers."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    data = None if body is None else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(
            urllib.request.Request(f"http://{address}{route}", data, headers), timeout=DEADLINE
        ) as r:
            return r.status, r.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


class Server(Command):
    """`slimerl serve` with a key. A job that uses it takes `flags`, and `env` for its environment."""

    env = {"SLIMERL_ENGINE_KEY": KEY}

    def __init__(self, model, folder, port=None, flags="--device cpu", module="slimerl"):
        self.model, self.key, self.port = model, KEY, port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.flags = f"--rollout-external-engine-addrs {self.address}"
        words = ["serve", "--hf-checkpoint", model, "--port", self.port, *flags.split()]
        cold = sys.executable != ENGINE_PYTHON or module != "slimerl"
        super().__init__([ENGINE_PYTHON, "-m", module, *words], folder, self.env, cold)

    def request(self, route, body=None):
        return request(self.address, route, body, KEY)

    def ready(self):
        self.wait_until(lambda: self.request("/server_info")[0] == 200)
        return self


@pytest.fixture(scope="session")
def engine(tiny_model, tmp_path_factory):
    with Server(tiny_model(), tmp_path_factory.mktemp("engine")) as server:
        yield server.ready()
