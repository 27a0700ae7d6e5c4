"""Starts the dispatcher over a run's engines, and the routes by which plug-ins reach it."""

from contextlib import AsyncExitStack

from slimerl.config.engine_groups import model_names
from slimerl.engine.dispatcher import Dispatcher
from slimerl.engine.pool import EnginePool
from slimerl.engine.router import serve_router
from slimerl.engine.state import Process
from slimerl.launch.inputs import Inputs


async def start_dispatcher(
    stack: AsyncExitStack, inputs: Inputs, processes: dict[str, Process], version: int
) -> Dispatcher:
    """Return a dispatcher whose engines have not started yet. The stack closes all that this opens."""
    sets = [prompt_set.spec for prompt_set in inputs.sets]
    pool = EnginePool(inputs.config, inputs.plan, processes, version, sets=sets)
    stack.push_async_callback(pool.close)
    dispatcher = Dispatcher(
        pool, inputs.config, inputs.tokenizer, has_agents=inputs.recipe.sets.limits.multi_turn
    )
    stack.push_async_callback(dispatcher.close)
    await _serve_routers(stack, inputs, dispatcher)
    return dispatcher


async def _serve_routers(stack: AsyncExitStack, inputs: Inputs, dispatcher: Dispatcher) -> None:
    """Serve /generate for the policy and for each frozen model, and put the ports in the plug-ins' `args`."""
    options = inputs.config.engine
    host = options.sglang_router_ip
    policy_port = await stack.enter_async_context(serve_router(dispatcher, host, options.sglang_router_port))
    frozen_names = {engine.frozen for engine in dispatcher.pool.engines}
    routers = {}
    for name in model_names(inputs.config):
        port = policy_port
        if name in frozen_names:
            port = await stack.enter_async_context(serve_router(dispatcher, host, port=0, frozen=name))
        routers[name] = (host, port)
    inputs.args.sglang_router_port = policy_port
    inputs.args.sglang_model_routers = routers
