"""The rollout side in this process, on scripted engines: no Ray and no trainer."""

import asyncio
import contextlib
import functools
import json
import shlex
from dataclasses import dataclass, field

from slimerl import event_loop
from slimerl.concurrency import cancel
from slimerl.config.flags import parse
from slimerl.config.preview import Preview
from slimerl.data.ledger import Ledger
from slimerl.loops.inputs import Inputs, read_inputs
from slimerl.rollout.dispatcher import Dispatcher
from slimerl.rollout.fleet import Fleet
from slimerl.rollout.manager import RolloutManager
from slimerl.rollout.router import serve_router
from tests import tiny
from tests.scripted_engine import ScriptedEngine, decode, encode

PLUGIN = "tests.rollout.plugin"
DEADLINE = 60


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        event_loop.run(asyncio.wait_for(test(*args, **kwargs), DEADLINE), DEADLINE)

    return run


async def until(condition):
    async with asyncio.timeout(DEADLINE / 2):
        while not condition():
            await asyncio.sleep(0.002)


def write_inputs(folder, rows=100, **sizes):
    """A checkpoint with no weights, and prompts whose label is their row."""
    tiny.tokenizer().save_pretrained(tiny.config_only(folder / "model", **sizes))
    lines = (json.dumps({"input": f"This is row {row:05}:", "label": row}) + "\n" for row in range(rows))
    (folder / "prompts.jsonl").write_text("".join(lines))
    return folder


def row_of(request):
    return int(decode(request["input_ids"]).partition(":")[0][-5:])


def says(text):
    """A `next_token` whose replies to the prompts of `write_inputs` spell `text`, a string or ids."""
    ids, colon = encode(text) if isinstance(text, str) else text, encode(":")[0]
    return lambda so_far: ids[len(so_far) - so_far.index(colon) - 1]


def labels(groups):
    return [group[0].label for group in groups]


@dataclass
class Stack:
    inputs: Inputs
    engines: list[ScriptedEngine]
    fleet: Fleet
    dispatcher: Dispatcher
    manager: RolloutManager
    faults: list[str] = field(default_factory=list)
    warm_up: list[dict] = field(default_factory=list)  # the requests that an engine got at its start

    @property
    def engine(self):
        return self.engines[0]

    @property
    def buffer(self):
        return self.manager.ledger.source.buffer

    async def publish(self, version):
        """A weight update, as the loops do it."""
        async with self.dispatcher.paused():
            self.fleet.version = version
            await self._seal(self.fleet.alive())

    async def recover(self, engine):
        return await self.fleet.revive(engine) or await self._seal([engine])

    async def _seal(self, engines):
        for engine in engines:
            await engine.client.call("/flush_cache", {}, timeout=5)
            await engine.client.call("/update_weight_version", {"new_version": str(self.fleet.version)})
            engine.version = self.fleet.version
        self.fleet.admit(engines)


@contextlib.asynccontextmanager
async def running(folder, flags="", engines=1, asynchronous=False, info=None, **values):
    """`engines` is a count, or the addresses of ones that run. `info` adds to their /server_info.

    `values` are set on the plug-ins' args.
    """
    async with contextlib.AsyncExitStack() as exits:
        servers = [await ScriptedEngine().start() for _ in range(engines if isinstance(engines, int) else 0)]
        for server in servers:
            exits.push_async_callback(server.stop)
            server.info |= info or {}
        addresses = [server.address for server in servers] or engines
        usual = (
            f"--hf-checkpoint {folder}/model --prompt-data {folder}/prompts.jsonl --label-key label "
            "--device cpu --rm-type random --num-rollout 10 --rollout-batch-size 2 --n-samples-per-prompt 2 "
            f"--rollout-max-response-len 8 --rollout-external-engine-addrs {' '.join(addresses)}"
        )
        config = parse(shlex.split(f"{usual} {flags}"))
        inputs = read_inputs(config, Preview(config, asynchronous).plan)
        vars(inputs.args).update(values)

        fleet = Fleet(config, inputs.plan, {}, 0)
        exits.push_async_callback(fleet.close)
        dispatcher = Dispatcher(fleet, config, inputs.tokenizer)
        exits.push_async_callback(dispatcher.close)
        router = serve_router(dispatcher, "127.0.0.1", 0)
        inputs.args.sglang_router_port = await exits.enter_async_context(router)
        ledger = Ledger(inputs.new_source())
        manager = RolloutManager(config, inputs.plan, inputs.args, ledger, inputs.eval_sets, dispatcher)
        exits.push_async_callback(manager.close)

        stack = Stack(inputs, servers, fleet, dispatcher, manager)
        await fleet.start()
        await stack.publish(0)
        for server in servers:
            stack.warm_up, server.requests = server.requests, []
        watchers = (fleet.supervise(engine, stack.recover, stack.faults.append) for engine in fleet.engines)
        exits.push_async_callback(cancel, list(map(asyncio.ensure_future, watchers)))
        yield stack
