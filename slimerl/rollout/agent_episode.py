"""Holds the environment that runs an agent against the endpoint, and the service that all agents share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from slimerl.agents.commands import takes_prompt_variable
from slimerl.agents.endpoint import Endpoint
from slimerl.agents.host import AgentHost
from slimerl.agents.jobs import Task
from slimerl.agents.runner import AgentProgram, AgentResult, AgentRun, agent_hosts
from slimerl.agents.session import Session
from slimerl.agents.shared import SharedWorker
from slimerl.agents.tries import Tries
from slimerl.engine.dispatcher import Dispatcher
from slimerl.engine.seeds import seed_of
from slimerl.rewards.scorer import EpisodeFolder
from slimerl.rollout.agent_address import AgentAddress
from slimerl.rollout.agent_models import AgentModels
from slimerl.rollout.context import CONTEXT, Context
from slimerl.rollout.scoring import score_folder
from slimerl.system.concurrency import watched
from slimerl.system.plugins import name_of
from slimerl.system.spread import Spread
from slimerl.types.environment import NamedEnvironment, Policy, PromptForm
from slimerl.types.errors import EpisodeFailed, NodeInDoubt, RunAgain, UsageError, WorkerLost
from slimerl.types.nodes import Nodes
from slimerl.types.numeric import is_number
from slimerl.types.reward import NamedReward
from slimerl.types.sample import Group, Sample, Status


class Agent(NamedEnvironment):
    """An environment in which a client of OpenAI's or Anthropic's API calls the policy.

    An episode is `function(task)`, which returns the reward, or the shell command `command`, each in a
    process of its own. With `worker`, many episodes share a long-lived process of any Python environment.
    """

    prompt_form = PromptForm.AS_WRITTEN
    may_set_reward = True
    bounds_response = False

    def __init__(
        self,
        function: Callable[[Task], Any] | None = None,
        *,
        command: str | None = None,
        worker: SharedWorker | None = None,
        name: str | None = None,
    ) -> None:
        match function, command, worker:
            case None, str(), None if command and command.strip():
                self.name = name or "the agent's command"  # not the command itself, which may hold a secret
            case None, None, SharedWorker(file=file):
                self.name = name or f"the agent {file}"
            case _, None, None if callable(function):
                self.name = name or f"the agent {name_of(function)}"
            case _:
                raise UsageError(
                    "an Agent takes either a function or command=, which is a shell command, "
                    "or worker=, which is a SharedWorker"
                )
        self.program = AgentProgram(name=self.name, function=function, command=command, worker=worker)

    async def __call__(self, sample: Sample, policy: Policy) -> Group:
        context = CONTEXT.get()
        is_in_the_run = any(prompt_set.environment is self for prompt_set in context.run.sets)
        if not context.run.run_agent or not is_in_the_run:
            raise UsageError(f"{self.name} runs only as the environment of the run, or of one of its sets")
        return await context.run.run_agent(self, sample, context)

    def is_sealed(self, reward: NamedReward | None) -> bool:
        """Tell whether the agent is a command that only the set's reward scores, and so gets no label."""
        command = self.program.command
        if command is None:
            return False
        return takes_prompt_variable(command) or (reward is not None and reward.takes_folder)


class AgentService:
    """Runs the episodes of all agents of a run, behind one endpoint."""

    def __init__(
        self,
        endpoint: Endpoint,
        models: AgentModels,
        hosts: dict[Agent, Spread[AgentHost]],
        most_at_once: int,
    ) -> None:
        self.endpoint = endpoint
        self._models = models
        self._hosts = hosts
        self._places = asyncio.Semaphore(most_at_once)

    async def episode(self, agent: Agent, drawn: Sample, context: Context) -> Group:
        """Run one episode, and return its pieces, each with the episode's reward.

        If the model made the episode fail, the pieces hold the cause in `failure` instead. After any other
        failure, the result is one sample with the status FAILED.
        """
        timeout = context.run.config.agent.episode_timeout
        async with self._places:
            tries = Tries(agent.name, self._hosts[agent])
            while True:
                run = AgentRun(agent.program, tries.station, timeout, alone=tries.is_last)
                with tries.station.busy():
                    try:
                        return await self._try(agent, drawn, context, run, tries)
                    except RunAgain as cause:
                        interruption = cause
                    finally:
                        await run.release()
                tries.again(interruption)

    async def _try(self, agent: Agent, drawn: Sample, context: Context, run: AgentRun, tries: Tries) -> Group:
        """Run the episode on one node, and score its folder there. It may raise RunAgain."""
        pieces = [replace(drawn, status=Status.FAILED)]
        cause: str | None = "infrastructure"  # if our own code raises
        output = ""
        session = self._models.session(drawn, context)
        with context.phase.agent_failures.watch(agent.name, 1) as call:
            try:
                with _with_final_cause(session, tries):
                    result = await self._run(agent, drawn, session, context, run)
                    _check(result, session, drawn, context)
            except EpisodeFailed as error:
                cause = error.cause
                output = error.output
                raise
            cause = None
            output = result.output
            pieces = session.pieces(drawn)
            for piece in pieces:
                piece.reward = result.reward
        if call.failure:
            pieces = session.pieces(drawn)
        node = tries.station.node
        statistics = session.statistics()
        statistics |= {"node": node.name, "tries": tries.count}
        budget = context.sampling["max_new_tokens"]
        for piece in pieces:
            piece.failure = call.failure
            piece.rollout_id = drawn.index
            piece.non_generation_time = statistics["environment_time"]
            piece.episode = statistics | {"budget": budget, "failure": cause, "output": output}
        if cause:
            return pieces
        reward = context.scorer.own_reward(drawn)
        if reward and reward.takes_folder:
            await score_folder(context, pieces, EpisodeFolder(node, run.folder))
        if not pieces[-1].failure:
            tries.note_success()
        return pieces

    async def _run(
        self, agent: Agent, drawn: Sample, session: Session, context: Context, run: AgentRun
    ) -> AgentResult:
        with self.endpoint.admitting(session) as access:
            task = Task(
                prompt=drawn.prompt,
                label=drawn.label,
                metadata=drawn.metadata,
                base_url="",  # the episode's node fills in the address and the folder
                api_key=access.key,
                model=self.endpoint.model,
                seed=seed_of(context.run.config.model.seed, context.phase.evaluation, drawn.index or 0),
                max_context=context.max_context,
                sample_id=drawn.index,
                group_id=drawn.group_index,
                step=context.phase.step,
                evaluation=context.phase.evaluation,
            )
            running = run.run(task, session, agent.is_sealed(context.scorer.own_reward(drawn)))
            return await watched(running, access.engines_failed)


def agents_among(environments: Iterable[NamedEnvironment]) -> list[Agent]:
    """Return the agents among these environments, without repeats."""
    return [environment for environment in dict.fromkeys(environments) if isinstance(environment, Agent)]


@contextlib.asynccontextmanager
async def serve_agents(
    agents: list[Agent], dispatcher: Dispatcher, nodes: Nodes
) -> AsyncIterator[AgentService]:
    """Open the endpoint, and load each agent on each node. The engines must be up."""
    options = dispatcher.config.agent
    models = AgentModels(dispatcher)
    await models.check()
    endpoint = Endpoint(models.policy_name)
    address = AgentAddress(endpoint, options, nodes)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(endpoint.listening(address.host, options.agent_port))
        hosts = {}
        for agent in agents:
            packed = agent.program.pack(dispatcher.pool.plan.deterministic)
            hosts[agent] = await stack.enter_async_context(agent_hosts(packed, nodes, address.url_from))
        yield AgentService(endpoint, models, hosts, most_at_once=options.max_concurrent_episodes)


@contextlib.contextmanager
def _with_final_cause(session: Session, tries: Tries) -> Iterator[None]:
    """Turn a failure in this block into the EpisodeFailed that is counted, or into a RunAgain."""
    try:
        yield
    except WorkerLost as error:
        if not tries.is_last:
            raise
        problem = f"it was tried {tries.count} times, and the last time {error}"
        raise EpisodeFailed("infrastructure", problem, "") from None
    except EpisodeFailed as error:
        blamed = _blame(error, session)
        if tries.may_be_the_nodes_fault(blamed):
            raise NodeInDoubt(str(blamed)) from None
        if tries.is_at_home:
            raise blamed from None
        problem = f"on the node {tries.station.node.name}, {blamed.problem}"
        raise EpisodeFailed(blamed.cause, problem, blamed.output) from None
    except UsageError as error:  # the agent's server died, and cannot load the agent again
        if tries.is_at_home:
            raise
        raise NodeInDoubt(str(error)) from None


def _blame(error: EpisodeFailed, session: Session) -> EpisodeFailed:
    """Give a failure its final cause, by what happened to the episode's calls."""
    if error.cause == "infrastructure":
        return error
    call = session.failed_call
    problem = f"{error.problem}, after its last call failed: {call.message}" if call else error.problem
    if not session.answered:
        return EpisodeFailed("no_call", problem, error.output)
    if call:
        return EpisodeFailed(call.cause if call.by_model else "infrastructure", problem, error.output)
    return error


def _check(result: AgentResult, session: Session, drawn: Sample, context: Context) -> None:
    """Raise EpisodeFailed if an agent that ended well left nothing to train on."""
    if not session.answered:
        raise EpisodeFailed("no_call", "it got no reply from the model", result.output)
    reward = result.reward
    distills = context.run.config.algorithm.use_opd
    if reward is None and not distills and not context.scorer.can_score(drawn):
        problem = "it gave no reward of its own, and there is no --rm-type or --reward to score it"
        raise EpisodeFailed("no_reward", problem, result.output)
    key = context.reward_key(drawn) or "score"
    may_have_any_keys = context.run.algorithm.final_rewards is not None
    if isinstance(reward, dict) and not may_have_any_keys and not is_number(reward.get(key)):
        problem = f"its reward {reward!r:.200} has no finite number under {key!r}, which --reward-key names"
        raise EpisodeFailed("no_reward", problem, result.output)
