"""What a user's policy loss is given, what the Plan makes of it, and how its faults are reported."""

import logging
import math
import threading

import pytest
import torch

from slimerl.compat.flags import parse
from slimerl.config.hub import read_architecture
from slimerl.launch.objects import Objects
from slimerl.plan.hardware import this_machine
from slimerl.types.errors import UsageError
from slimerl.types.needs import Needs
from testkit.plans import plan_of
from tests.algorithms import functions
from tests.algorithms.functions import centred, soft_clip
from tests.algorithms.support import algorithm_of, evaluate

JOB = (
    "--device cpu --prompt-data p.jsonl --rm-type math --num-rollout 1 --rollout-batch-size 2 "
    "--n-samples-per-prompt 4 --rollout-max-response-len 16 --rollout-top-p 0.9 "
    "--rollout-external-engine-addrs 127.0.0.1:1"
)


def reinforce(x):
    return -x.advantages * x.log_probs


@pytest.fixture
def plan(model):
    def plan(flags="", **objects):
        config = parse(f"--hf-checkpoint {model} {JOB} {flags}".split())
        return plan_of(config, read_architecture(model), this_machine(), objects=Objects(**objects))

    return plan


def test_with_needs_declared_the_plan_is_grpos(plan):
    loss = Needs()(lambda x: soft_clip(x))
    estimator = Needs()(lambda group: centred(group))
    assert plan(policy_loss=loss, advantage_estimator=estimator) == plan()


def test_plain_functions_keep_the_fast_path_but_run_every_sample(plan):
    grpo = plan()
    own = plan(policy_loss=soft_clip, advantage_estimator=centred)
    assert own.trainer.packing == grpo.trainer.packing
    assert own.trainer.packing.share_prefixes
    assert own.replays_sampling
    assert own.trainer.head_start
    assert own.trainer.old_policy_from == grpo.trainer.old_policy_from
    assert grpo.trainer.skip_zero_advantages
    assert not own.trainer.skip_zero_advantages


def test_options_that_only_other_functions_read_are_noted(plan):
    flags = "--eps-clip 0.1 --disable-rewards-normalization"
    notes = "\n".join(plan(flags, policy_loss=soft_clip, advantage_estimator=centred).notes)
    assert "--eps-clip: not used, as --policy-loss is not ppo" in notes
    assert "--disable-rewards-normalization: not used" in notes


def test_a_run_says_what_a_loss_without_a_declaration_costs(caplog):
    caplog.set_level(logging.INFO, "slimerl")
    algorithm_of(policy_loss=Needs()(lambda x: soft_clip(x)))
    assert not caplog.text
    algorithm_of(policy_loss=soft_clip)
    assert "--policy-loss soft_clip declares no needs, so its logits are computed twice" in caplog.text


def test_groups_of_one_are_a_warning_under_functions_that_may_learn_from_them(plan):
    for objects in ({"policy_loss": soft_clip}, {"advantage_estimator": centred}):
        warnings = plan("--n-samples-per-prompt 1 --normalize-advantages", **objects).warnings
        assert any("--n-samples-per-prompt is 1" in warning for warning in warnings)


def test_a_path_names_a_loss_and_the_importance_weights_act_on_it():
    algorithm = algorithm_of(f"--policy-loss {functions.__file__}:soft_clip")
    _, gradient = evaluate(algorithm, [-5.0, -5.0], advantages=[2.0, 2.0], rollout_log_probs=[-4.0, 0.0])
    assert gradient == pytest.approx([-2 * math.exp(-1), -2])


def test_a_plain_function_sees_one_sequence_at_a_time():
    def mine(x):
        metrics = {"long": torch.ones_like(x.log_probs, dtype=torch.bool)} if len(x.log_probs) > 1 else {}
        return reinforce(x) / len(x.log_probs) + x.sequence_mean(x.log_probs) - x.log_probs.mean(), metrics

    sums, gradient = evaluate(algorithm_of(policy_loss=mine), [-1.0] * 5, [1, 4], advantages=[1.0] * 5)
    assert gradient == pytest.approx([-1] + [-0.25] * 4)
    assert sums["long"] == 4


def test_an_operation_in_place_changes_no_other_term():
    def mine(x):
        x.old_log_probs.zero_()
        return -x.advantages * x.log_probs.mul_(3)

    sums, gradient = evaluate(algorithm_of(policy_loss=mine), [-1.0], advantages=[1.0])
    assert (gradient, sums["ppo_kl"]) == ([-3], 0)


def test_an_unknown_engine_log_prob_is_the_old_one():
    algorithm = algorithm_of(policy_loss=lambda x: (reinforce(x), {"engine": x.engine_log_probs}))
    columns = {"advantages": [1.0] * 3, "old_log_probs": [-1.0, -2.0, -4.0]}
    sums, _ = evaluate(algorithm, [-9.0] * 3, rollout_log_probs=[0.0, math.nan, -8.0], **columns)
    assert sums["engine"] == -11


def test_the_trial_leaves_no_state_in_a_closure():
    calls = []

    def counting(x):
        calls.append(1)
        return reinforce(x)

    algorithm_of(policy_loss=counting)
    assert calls == []


def test_a_declared_loss_may_draw_at_random():
    loss = Needs()(lambda x: reinforce(x) * torch.rand_like(x.log_probs))
    assert algorithm_of(policy_loss=loss).needs == Needs()


def locking():
    lock = threading.Lock()
    return lambda x: lock and reinforce(x)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: x.log_probs - x.ref_log_probs, r"must declare @slimerl.Needs\(reference=True\)"),
        (lambda x: reinforce(x).mean(), r"its loss has the shape \[\]. It must be a tensor of shape \[8\]"),
        (lambda x: reinforce(x)[:, None], r"its loss has the shape \[8, 1\]"),
        (lambda x: reinforce(x)[1:], r"its loss has the shape \[7\]"),
        (lambda x: None, "its loss is None"),
        (lambda x: (reinforce(x), {"mean": 0.5}), "its metric 'mean' is 0.5"),
        (lambda x: (reinforce(x), {"loss": x.entropy}), "a metric named 'loss'"),
        (lambda x: x.logprobs, "AttributeError: .*logprobs"),
        (lambda x: -x.advantages * x.old_log_probs, "has no gradient"),
        (lambda args, x: x, r"must be callable as \(x\)"),
        (locking(), "cannot be sent to the trainer's ranks"),
        (Needs()(lambda x: reinforce(x) - x.entropy), "must have gradient_without_advantage=True"),
        (Needs()(lambda x: reinforce(x) / len(x.log_probs)), "must have whole_sequences=True"),
        (Needs()(lambda x: x.sequence_mean(reinforce(x))), "must have whole_sequences=True"),
        (Needs(full_logits=True)(lambda x: reinforce(x)), r"declares Needs\(full_logits=True\)"),
    ],
)
def test_a_faulty_loss_is_refused_by_name_before_the_start(loss, message):
    with pytest.raises(UsageError, match=f"^--policy-loss <lambda>.*{message}"):
        algorithm_of(policy_loss=loss)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy-loss gsp", "but got 'gsp'; did you mean gspo"),
        ("--policy-loss cispo --advantage-estimator gspo", "gspo also sets the loss"),
        ("--policy-loss gspo --loss-type sft_loss", "not called under --loss-type sft_loss"),
        ("--advantage-estimator cispo --eps-clip-c 2", "--eps-clip-c does not apply to --policy-loss cispo"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        algorithm_of(flags)
