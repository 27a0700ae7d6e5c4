"""Chooses a run's advantage estimator and policy loss, checks them, and says what they need."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from slimerl.algorithms.advantages import ESTIMATORS, BuiltInEstimator
from slimerl.algorithms.algorithm import Algorithm
from slimerl.algorithms.baselines import centred
from slimerl.algorithms.credit import Estimator, outcome
from slimerl.algorithms.losses import DEFAULT_LOSS, LOSSES, BuiltInLoss
from slimerl.algorithms.objective import Loss, policy_objective, sft_objective
from slimerl.compat.estimators import ESTIMATORS_WITH_A_LOSS, SIGNAL_HOOKS, check_estimator_hooks
from slimerl.config.options import Config, flag
from slimerl.config.options.training import AlgorithmOptions
from slimerl.config.spelling import suggestion
from slimerl.launch.objects import Objects
from slimerl.launch.prompt_sets import Sets
from slimerl.plan.plan import Plan
from slimerl.plan.workload import Unused
from slimerl.system.interpreter import FunctionAt
from slimerl.system.plugins import check_call, load_function, load_plugin, name_of
from slimerl.types.errors import UsageError, log
from slimerl.types.needs import Needs, declared_needs
from slimerl.types.objective import RankHooks, TokenObjective

type Choice = str | Callable[..., Any]  # a built-in name, a path, or a function

# What each of these options needs when it is set.
OPTION_NEEDS = {
    "loss_type": Needs(gradient_without_advantage=True),
    "entropy_coef": Needs(gradient_without_advantage=True),
    "kl_coef": Needs(reference=True, old_log_probs=True, gradient_without_advantage=True),
    "kl_loss_coef": Needs(reference=True, gradient_without_advantage=True),
    "use_opd": Needs(old_log_probs=True, gradient_without_advantage=True),
    "normalize_advantages": Needs(whole_rollout=True, gradient_without_advantage=True),
}
# The options that only a run with advantages reads, whatever its estimator.
ADVANTAGE_OPTIONS = ("normalize_advantages", "overlong_buffer_len", "overlong_penalty", "use_routing_replay")
# The needs of a function that declares none. They are safe for any loss, or for any estimator.
ANY_LOSS = Needs(whole_sequences=True, gradient_without_advantage=True)
ANY_ESTIMATOR = Needs(reads_samples=True)
# What a user's function may declare.
LOSS_NEEDS = (
    "whole_sequences",
    "gradient_without_advantage",
    "reference",
    "old_log_probs",
    "engine_log_probs",
    "whole_rollout",
)
ESTIMATOR_NEEDS = ("reads_samples", "engine_log_probs", "whole_rollout")


@dataclass(frozen=True, kw_only=True)
class _Chosen[Part]:
    """An estimator or a loss, with what it needs."""

    part: Part
    needs: Needs
    reads: tuple[str, ...] = ()  # the options that it reads, among those that only some built-in choices read


def choose_algorithm(config: Config, objects: Objects) -> Algorithm:
    """Return the algorithm that the options or the objects name. Refuse options that it cannot follow."""
    options = config.algorithm
    estimator_choice, loss_choice = _choices(options, objects)
    estimator = _choose_estimator(estimator_choice, config)
    loss = _choose_loss(loss_choice, options)
    if options.eps_clip_c is not None:
        if options.eps_clip_c <= 1:
            raise UsageError("--eps-clip-c must be above 1")
        if options.loss_type == "policy_loss" and "eps_clip_c" not in loss.reads:
            raise UsageError(f"--eps-clip-c does not apply to {loss.part.name}")

    needs = Needs()
    changed = config.changed()
    for option, option_needs in OPTION_NEEDS.items():
        if option in changed:
            needs |= option_needs.caused_by(flag(option))
    needs |= estimator.needs.caused_by(estimator.part.name)
    if options.loss_type == "policy_loss":
        needs |= loss.needs.caused_by(loss.part.name)

    return Algorithm(
        estimator=estimator.part if options.uses_advantages else None,
        loss=loss.part,
        rank_hooks=RankHooks(objective=_objective(loss.part, options)),
        needs=needs,
        unused=tuple(_unused(options, estimator.reads, loss.reads)),
    )


def check_signal(algorithm: Algorithm, config: Config, plan: Plan, sets: Sets) -> list[str]:
    """Refuse groups of one sample if they give no gradient.

    If some other part of the run may still give a gradient, return a warning instead.
    """
    estimator = algorithm.estimator
    if not (estimator and plan.trainer and plan.generation) or config.batch.num_rollout == 0:
        return []
    options = config.algorithm
    changed = config.changed()
    # With any of these options, the user's code or a teacher decides a lone sample's gradient.
    own_signal = changed & {"use_opd", "loss_type", *SIGNAL_HOOKS}
    if config.batch.n_samples_per_prompt > 1 or own_signal:
        return []
    if estimator.compares_rewards is None:
        return [f"--n-samples-per-prompt is 1, so {estimator.name} has no other reward to compare one with"]
    if not estimator.compares_rewards:
        return []

    name = options.advantage_estimator
    problem = f"--n-samples-per-prompt is 1, and {name} learns only from how a group's rewards differ"
    kl_by_token = options.kl_coef and estimator.credit is not outcome
    own_loss = algorithm.loss.needs.gradient_without_advantage
    other_term = options.entropy_coef or options.kl_in_loss or kl_by_token or own_loss
    # These plug-ins may make groups of any size, or pieces with rewards of their own.
    own_groups = sets.needs.own_requests or changed & {"rollout_function_path", "data_source_path"}
    if other_term or own_groups:
        return [problem]
    without_groups = [name for name, row in ESTIMATORS.items() if row.baseline is None]
    raise UsageError(
        f"{problem}. Give --n-samples-per-prompt 8, or an --advantage-estimator that needs no group: "
        f"{' or '.join(without_groups)}"
    )


def _choices(options: AlgorithmOptions, objects: Objects) -> tuple[Choice, Choice]:
    """Return the estimator and the loss that the user asked for."""
    estimator: Choice = options.advantage_estimator
    if objects.advantage_estimator is not None:
        estimator = objects.advantage_estimator
        if not options.uses_advantages:
            raise UsageError("advantage_estimator changes advantages, and this loss has none")
    loss = options.policy_loss if objects.policy_loss is None else objects.policy_loss
    if loss is not None and options.loss_type != "policy_loss":
        raise UsageError(f"--policy-loss is not called under --loss-type {options.loss_type}")

    if isinstance(estimator, str) and estimator in ESTIMATORS_WITH_A_LOSS:
        both = ESTIMATORS_WITH_A_LOSS[estimator]
        if loss not in (None, both.loss):
            raise UsageError(
                f"--advantage-estimator {estimator} also sets the loss; with another --policy-loss, "
                f"give --advantage-estimator {both.estimator}"
            )
        return both.estimator, both.loss
    return estimator, DEFAULT_LOSS if loss is None else loss


def _choose_estimator(choice: Choice, config: Config) -> _Chosen[Estimator]:
    option = "--advantage-estimator"
    name = _named(option, choice)
    check_estimator_hooks(config, name, is_built_in=isinstance(choice, str) and choice in ESTIMATORS)
    if isinstance(choice, str) and choice in ESTIMATORS:
        row = ESTIMATORS[choice]
        return _Chosen(part=row.configured(name, config.algorithm), needs=row.needs, reads=row.reads)

    function = _load(option, choice, names=[*ESTIMATORS, *ESTIMATORS_WITH_A_LOSS])
    check_call(name, function, ("group",))
    needs = _needs_of(name, function, otherwise=ANY_ESTIMATOR, allowed=ESTIMATOR_NEEDS)
    estimator = Estimator(
        name=name,
        of_group=_portable(choice),
        kl_baseline=centred if config.batch.n_samples_per_prompt > 1 else None,
        in_drawn_order=needs.whole_rollout or config.model.deterministic,
    )
    return _Chosen(part=estimator, needs=needs)


def _choose_loss(choice: Choice, options: AlgorithmOptions) -> _Chosen[Loss]:
    option = "--policy-loss"
    name = _named(option, choice)
    if isinstance(choice, str) and choice in LOSSES:
        row = LOSSES[choice]
        bound = partial(row.function, options=options)
        loss = Loss(name=name, function=bound, needs=row.needs)
        return _Chosen(part=loss, needs=row.needs, reads=row.reads)

    function = _load(option, choice, names=LOSSES)
    check_call(name, function, ("x",))
    needs = _needs_of(name, function, otherwise=ANY_LOSS, allowed=LOSS_NEEDS)
    if needs is ANY_LOSS:
        log.info(
            f"{name} declares no needs, so its logits are computed twice and no sample is skipped; "
            "see slimerl.Needs"
        )

    from slimerl.algorithms.user_loss import CheckedLoss, try_loss  # it imports torch, which takes seconds

    checked = CheckedLoss(name=name, function=_portable(choice))
    try_loss(checked, needs, has_reference=bool(needs.reference or options.kl_coef or options.kl_in_loss))
    loss = Loss(
        name=name,
        function=checked,
        needs=needs,
        one_at_a_time=needs.whole_sequences,
    )
    return _Chosen(part=loss, needs=needs)


def _objective(loss: Loss, options: AlgorithmOptions) -> TokenObjective:
    """Return what the ranks minimise. `compat.training_hooks` replaces it under a custom loss."""
    if options.loss_type == "sft_loss":
        return TokenObjective(name="--loss-type sft_loss", compute=partial(sft_objective, options=options))
    return TokenObjective(name=loss.name, compute=partial(policy_objective, loss=loss, options=options))


def _named(option: str, choice: Choice) -> str:
    return f"{option} {choice if isinstance(choice, str) else name_of(choice)}"


def _load(option: str, choice: Choice, names: Collection[str]) -> Any:
    """Return the user's function. `names` are the built-in names, for the error about a misspelt name."""
    if not isinstance(choice, str):
        return choice
    if "." not in choice and ":" not in choice:
        raise UsageError(
            f"{option} takes {', '.join(names)}, or a function as file.py:name, but got {choice!r}"
            + suggestion(choice, names)
        )
    return load_plugin(option, choice)


def _portable(choice: Choice) -> Callable[..., Any]:
    return FunctionAt(choice, load_function) if isinstance(choice, str) else choice


def _needs_of(name: str, function: Any, otherwise: Needs, allowed: tuple[str, ...]) -> Needs:
    """Return the needs that a function declares, or else `otherwise`. Refuse a need that is not `allowed`."""
    needs = declared_needs(function, otherwise)
    for need in needs:
        if need not in allowed:
            raise UsageError(f"{name} declares Needs({need}=True), but may have only {', '.join(allowed)}")
    return needs


def _unused(
    options: AlgorithmOptions, estimator_reads: tuple[str, ...], loss_reads: tuple[str, ...]
) -> list[Unused]:
    """Return the options that have no effect, given the options that the estimator and the loss read."""
    unused = []
    if options.loss_type == "sft_loss":
        unused.append(Unused("--loss-type is not policy_loss or custom_loss", loss_reads))
    if not options.uses_advantages:
        unused.append(Unused("this loss has no advantages", (*estimator_reads, *ADVANTAGE_OPTIONS)))
    unused += _unread("--advantage-estimator", ESTIMATORS, estimator_reads)
    unused += _unread("--policy-loss", LOSSES, loss_reads)
    return unused


def _unread(
    option: str, table: Mapping[str, BuiltInEstimator | BuiltInLoss], reads: tuple[str, ...]
) -> list[Unused]:
    """Return the options that some rows of a table read, and the run's choice does not."""
    unused = []
    unread = dict.fromkeys(name for row in table.values() for name in row.reads if name not in reads)
    for idle in unread:
        readers = [name for name, row in table.items() if idle in row.reads]
        unused.append(Unused(f"{option} is not {' or '.join(readers)}", (idle,)))
    return unused
