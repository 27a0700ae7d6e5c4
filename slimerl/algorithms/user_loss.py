"""Guards a user's policy loss: it checks each call's result, and tries the loss before the run starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from slimerl.algorithms.losses import LossAndMetrics
from slimerl.types.algorithm import LossInputs, PolicyLoss
from slimerl.types.errors import UsageError, log
from slimerl.types.needs import Needs
from slimerl.types.objective import NOT_FINITE

# The trainer's own sums and metrics. A metric of the user's loss must not replace them.
RESERVED_METRICS = {
    "loss",
    "pg_loss",
    "ppo_kl",
    "entropy_loss",
    "kl_loss",
    "tis",
    "tis_abs",
    "tis_clipfrac",
    "opd_reverse_kl",
    "grad_norm",
    "global_batch_size",
    "step",
    "skipped",
    "tokens",
    "attended",
    "past_window",
    "loss_tokens",
    NOT_FINITE,
}
TRIAL_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class CheckedLoss:
    """A user's loss, whose faults become errors that name it. No check waits for the GPU."""

    name: str
    function: PolicyLoss

    def __call__(self, inputs: LossInputs) -> LossAndMetrics:
        # The loss gets copies, so that an in-place operation cannot change the objective's other terms.
        copies = {name: column.clone() for name, column in vars(inputs).items() if column is not None}
        try:
            result = self.function(LossInputs(**copies))
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        except Exception as error:
            error.add_note(f"{self.name} raised this.")
            raise

        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, metrics = result if has_metrics else (result, {})
        tokens = len(inputs.log_probs)
        checked = {}
        for name, metric in metrics.items():
            if name in RESERVED_METRICS:
                raise UsageError(f"{self.name} returns a metric named {name!r}, as is one of the trainer's")
            checked[name] = self._per_token(metric, tokens, f"its metric {name!r}").detach()
        return self._per_token(loss, tokens, "its loss"), checked

    def _per_token(self, value: Any, tokens: int, what: str) -> Tensor:
        if isinstance(value, Tensor) and value.shape == (tokens,):
            return value.float()
        found = f"has the shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.60}"
        raise UsageError(
            f"{self.name} was given {tokens} tokens, and {what} {found}. It must be a tensor of shape "
            f"[{tokens}], with one entry for each token; the trainer takes the mean"
        )


def try_loss(loss: CheckedLoss, needs: Needs, has_reference: bool) -> None:
    """Call a loss on made-up tokens. Refuse it if it fails, or contradicts the needs that it declares."""
    try:
        # The ranks get a copy made in the same way. Trying a copy also leaves the original's state untouched.
        copy = cloudpickle.loads(cloudpickle.dumps(loss))
    except Exception as error:
        raise UsageError(f"{loss.name} cannot be sent to the trainer's ranks: {error}") from error
    inputs = _made_up_inputs(needs.whole_sequences, has_reference)
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            _check_needs(copy, needs, inputs)
    except UsageError:
        raise
    except (RuntimeError, AssertionError) as error:  # as torch raises for a tensor that is meant for a GPU
        log.warning(f"{loss.name} could not be tried on the CPU, so its first call is in training: {error}")
    except Exception as error:
        raise UsageError(f"{loss.name} fails on made-up tokens: {type(error).__name__}: {error}") from error


def _check_needs(loss: CheckedLoss, needs: Needs, inputs: LossInputs) -> None:
    if not loss(inputs)[0].requires_grad:
        raise UsageError(f"{loss.name} has no gradient: it must depend on log_probs or on entropy")

    if not needs.gradient_without_advantage:
        zero_advantages = replace(inputs, advantages=torch.zeros(TRIAL_TOKENS))
        if _gradients(loss, zero_advantages).nan_to_num().any():
            raise UsageError(
                f"{loss.name} has a gradient where the advantage is 0, so its @slimerl.Needs must have "
                "gradient_without_advantage=True"
            )

    if not needs.whole_sequences:
        whole = _gradients(loss, inputs)
        repeats = torch.equal(whole, _gradients(loss, inputs))  # false for a loss that draws at random
        parts = [_gradients(loss, _take(inputs, part)) for part in (slice(0, 3), slice(3, None))]
        if repeats and not torch.allclose(whole, torch.cat(parts), rtol=1e-4, atol=1e-6):
            raise UsageError(
                f"{loss.name} gives a token a gradient that depends on the other tokens, so its "
                "@slimerl.Needs must have whole_sequences=True"
            )


def _made_up_inputs(whole_sequences: bool, has_reference: bool) -> LossInputs:
    log_probs = torch.linspace(-0.2, -3.0, TRIAL_TOKENS)
    change = torch.linspace(-0.1, 0.15, TRIAL_TOKENS)
    return LossInputs(
        log_probs=log_probs.clone().requires_grad_(),
        entropy=torch.linspace(0.5, 2.0, TRIAL_TOKENS).requires_grad_(),
        old_log_probs=log_probs + change,
        engine_log_probs=log_probs + 1.1 * change,
        advantages=torch.tensor([1.0, -0.5]).repeat(TRIAL_TOKENS // 2),
        _ref_log_probs=log_probs - change if has_reference else None,
        _sequence=torch.zeros(TRIAL_TOKENS, dtype=torch.long) if whole_sequences else None,
    )


def _take(inputs: LossInputs, part: slice) -> LossInputs:
    return LossInputs(**{name: column[part] for name, column in vars(inputs).items() if column is not None})


def _gradients(loss: CheckedLoss, inputs: LossInputs) -> Tensor:
    """Return the gradient of the summed loss with respect to each token's log-prob and entropy.

    The shape is [tokens, 2].
    """
    outputs = [inputs.log_probs, inputs.entropy]
    total = loss(inputs)[0].sum() + 0 * inputs.log_probs.sum()  # a loss may return a constant for some inputs
    return torch.stack(torch.autograd.grad(total, outputs, materialize_grads=True), dim=1)
