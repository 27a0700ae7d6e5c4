"""The Plan follows what plug-ins need, be they slime's hooks or Python objects, and reads no file."""

import builtins
import io
import statistics
from dataclasses import replace

import pytest

from slimerl.compat.flags import parse
from slimerl.compat.needs import HOOK_NEEDS
from slimerl.config.options import PluginOptions, flag
from slimerl.launch.objects import Objects
from slimerl.launch.recipe import make_recipe
from slimerl.plan.planner import make_plan
from slimerl.plan.search import Search
from slimerl.plan.workload import SetLimits, Workload
from slimerl.types.errors import UsageError
from slimerl.types.needs import Needs
from slimerl_megatron import models
from testkit import plans
from tests.plan.helpers import EXTERNAL, JOB, MODELS, QWEN3_1_7B, machines, plan_of

TOP_P = "--rollout-top-p 0.9 --rollout-max-response-len 1024"
APART = "--actor-num-gpus-per-node 1 --rollout-num-gpus 1"


def plan_with(needs, flags=""):
    config = parse(f"{JOB} {EXTERNAL} {flags}".split())
    workload = Workload(needs=needs, sets=SetLimits(truncates_sampling=True))
    return make_plan(config, MODELS["qwen3"], machines(0), workload)


def researchers_plan(declare):
    def soft_clip(x):
        ratio = (x.log_probs - x.old_log_probs).exp()
        return -x.advantages * 4 * (ratio - 1).sigmoid()

    def centred(group):
        mean = statistics.mean(sample.reward for sample in group)
        return [sample.reward - mean for sample in group]

    return plan_on_gpus(Objects(policy_loss=declare(soft_clip), advantage_estimator=declare(centred)))


def plan_on_gpus(objects):
    config = parse(f"{JOB} {TOP_P} {APART}".split())
    return plans.plan_of(config, models.describe(QWEN3_1_7B), machines(2), objects=objects)


def test_a_loss_and_an_estimator_that_need_nothing_get_the_plan_of_grpo():
    plan = researchers_plan(declare=Needs())
    assert plan == plan_on_gpus(Objects())
    assert plan.trainer.head_start and plan.trainer.skip_zero_advantages


def test_undeclared_ones_keep_prefix_sharing_the_micro_batch_and_top_p_replay():
    plan = researchers_plan(declare=lambda function: function)
    assert plan.trainer.packing == plan_on_gpus(Objects()).trainer.packing
    assert plan.trainer.packing.share_prefixes and plan.replays_sampling and plan.warnings == ()
    assert not plan.trainer.skip_zero_advantages  # any loss may have a gradient where the advantage is 0


@pytest.mark.parametrize(
    ("need", "holds"),
    [
        ("critic", lambda plan: plan.trainer.critic),
        ("reference", lambda plan: plan.trainer.reference),
        ("old_log_probs", lambda plan: plan.trainer.old_policy_from == 0),
        ("engine_log_probs", lambda plan: plan.trained_fields.get("rollout_log_probs") == "--mine"),
        ("whole_sequences", lambda plan: plan.trainer.whole_sequences),
        ("full_logits", lambda plan: plan.trainer.packing.whole_samples),
        ("full_logits", lambda plan: not plan.trainer.packing.share_prefixes),
        ("full_logits", lambda plan: not plan.replays_sampling),
        ("gradient_without_advantage", lambda plan: not plan.trainer.skip_zero_advantages),
        ("whole_rollout", lambda plan: not plan.trainer.head_start),
        ("own_requests", lambda plan: plan.generation.probe_weights),
        ("own_batches", lambda plan: not plan.replays_sampling),
        ("reads_samples", lambda plan: not plan.generation.samples_as_arrays),
        ("all_samples", lambda plan: plan.keeps_samples),
        ("train_metadata", lambda plan: "train_metadata" in plan.trained_fields),
    ],
)
def test_a_need_is_met_only_if_it_is_there(need, holds):
    assert holds(plan_with(Needs(**{need: True}).caused_by("--mine")))
    assert not holds(plan_with(Needs()))


def test_the_old_policy_runs_for_a_plug_in_even_if_the_ratio_is_to_the_engine():
    assert plan_with(Needs(), "--use-rollout-logprobs").trainer.old_policy_from is None
    assert plan_with(Needs(old_policy=True), "--use-rollout-logprobs").trainer.old_policy_from == 1


def test_notes_and_warnings_name_the_cause():
    plan = plan_with(
        Needs(whole_rollout=True).caused_by("--one") | Needs(full_logits=True).caused_by("--two")
    )
    assert "training waits for the whole rollout, because of --one" in plan.notes
    assert "prefix sharing is off: it would change the result under --two" in plan.notes
    assert plan.warnings[0].startswith("top-p or top-k is a mismatch, because of --two")
    assert (
        "training waits for the whole rollout, because of a plug-in"
        in plan_with(Needs(whole_rollout=True)).notes
    )


def test_the_warning_of_own_requests_names_the_plug_in_and_what_is_safe():
    [warning] = plan_with(Needs(own_requests=True).caused_by("--environment")).warnings
    assert "mismatch if --environment sends requests to the engines itself" in warning
    assert "policy.generate" in warning
    assert not plan_with(Needs()).warnings


def test_each_of_slimes_hooks_has_its_needs():
    of_sets = {"custom_generate_function_path"}
    assert set(PluginOptions.model_fields) - of_sets - {"custom_config_path"} == set(HOOK_NEEDS)


@pytest.mark.parametrize(
    "hook", ["custom_tis_function_path", "custom_advantage_function_path", "custom_megatron_init_path"]
)
def test_a_trainers_hook_is_noted_in_a_run_without_one(hook):
    notes = plan_of(f"--debug-rollout-only {flag(hook)} f.g").notes
    assert f"{flag(hook)}: not used, as this mode has no trainer" in notes


@pytest.mark.parametrize(
    "flags",
    [
        "--partial-rollout",
        "--save-debug-rollout-data {rollout_id}.pt",
        "--dynamic-sampling-filter-path f.g",
        "--use-opd --rm-url http://teacher",
        "--deterministic",
    ],
)
def test_samples_stay_lists_for_whatever_reads_or_stores_them(flags):
    assert plan_of("", asynchronous=True).generation.samples_as_arrays
    assert not plan_of(flags, asynchronous=True).generation.samples_as_arrays


@pytest.mark.parametrize("length", ["--num-rollout 2", "--num-epoch 2"])
def test_rows_given_in_python_count_as_prompts(length):
    config = parse(f"--hf-checkpoint m {length} --rollout-batch-size 4 --n-samples-per-prompt 4".split())
    with pytest.raises(UsageError, match="--prompt-data"):
        plans.plan_of(config, MODELS["qwen3"], machines(0))
    objects = Objects(prompt_data=[{"input": "a"}], reward=lambda sample: 1.0)
    assert plans.plan_of(config, MODELS["qwen3"], machines(0), objects=objects).source == "engines"


def test_planning_reads_no_file(tmp_path, monkeypatch):
    (tmp_path / "data.yaml").write_text("data: {datasets: [{name: a, path: a.jsonl, top_p: 0.9}]}")
    (tmp_path / "engines.yaml").write_text("sglang: [{name: policy, server_groups: [{num_gpus: 2}]}]")
    files = f"--data-config {tmp_path}/data.yaml --sglang-config {tmp_path}/engines.yaml"
    config = parse(JOB.replace("--prompt-data p", files).split())
    workload = make_recipe(config).workload
    search = Search(config=config, model=MODELS["qwen3"], hardware=machines(4), workload=workload)

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", None)
        patch.setattr(io, "open", None)
        plan = make_plan(config, MODELS["qwen3"], machines(4), workload)
        wider = replace(search, config=config.with_options({"rollout_num_gpus_per_engine": 2})).layouts()[0]
    assert [len(engine.slots) for engine in plan.generation.engines] == [1, 1]
    assert [len(engine.slots) for engine in wider.plan.generation.engines] == [2]
    assert any("top-p and top-k are replayed" in note for note in plan.notes)


def test_an_agent_that_is_only_evaluated_reads_the_parser_flags_too(tmp_path):
    path = tmp_path / "eval.yaml"
    path.write_text("datasets: [{name: held, path: p, agent_command: ./agent}]")
    flags = f"--rollout-external-engine-addrs a:1 --sglang-tool-call-parser qwen --eval-config {path}"
    assert not any("--sglang-* flags" in note for note in plan_of(flags).notes)
