"""A run resumed in any layout equals an unbroken one."""

from pathlib import Path

import pytest

from slimerl.checkpoint.folders import latest_folder, read_checkpoint
from slimerl.data.dumps import load_dump
from slimerl.types.errors import SlimerlError
from testkit import oracle, ranks
from testkit.ranks import CP, EP, PP, TP
from tests.trainer import papers
from tests.trainer.check import ROLLOUTS, TWO_STEPS, column

pytestmark = pytest.mark.e2e

FIXTURES = Path(__file__).parents[1] / "fixtures" / "version_1"
COSINE = f"{TWO_STEPS} --lr-decay-style cosine --lr-decay-iters 4"
PPO = "--advantage-estimator ppo --use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k3 --ref-update-interval 1"


@pytest.mark.parametrize(
    ("family", "flags", "before", "after"),
    [
        ("qwen3", "", TP, PP),
        ("qwen2", "--async-save", "--actor-num-gpus-per-node 3", f"{TP} {CP} --sequence-parallel"),
        ("llama", f"{PPO} --async-save", f"{PP} --actor-num-gpus-per-node 4", TP),
        ("qwen3_moe", "", f"{EP} {TP} --actor-num-gpus-per-node 4", ""),
        ("qwen3_moe", PPO, PP, f"{EP} --expert-tensor-parallel-size 2"),
        ("qwen3_5_moe", "", f"{TP} {EP} --actor-num-gpus-per-node 4", PP),
        pytest.param("nemotron_h", "--use-routing-replay", f"{TP} {EP}", PP, marks=pytest.mark.slow),
        ("glm4", "", TP, ""),
        ("deepseek_v3", "--use-routing-replay", f"{PP} {EP}", TP),
        ("gpt_oss", "--async-save", EP, TP),
        pytest.param("gemma4", "--use-routing-replay", f"{TP} {EP}", PP, marks=pytest.mark.slow),
        ("qwen3", "--hidden-dropout 0.1", "", ""),
    ],
)
def test_resume(tiny_model, tmp_path, family, flags, before, after):
    model, flags = tiny_model(family), f"{COSINE} {flags}"
    unbroken = ranks.train(model, flags, ROLLOUTS, tmp_path / "unbroken")
    metrics = ranks.train(model, f"{flags} {before}", ROLLOUTS[:1], save=tmp_path / "saved")
    metrics += ranks.train(
        model, f"{flags} {after}", ROLLOUTS[1:], tmp_path / "resumed", resume=tmp_path / "saved", first=1
    )
    for name in ("step", "lr-pg_0", "grad_norm", "critic-grad_norm", "kl_loss"):
        assert column(metrics, name) == pytest.approx(column(unbroken, name), rel=1e-4, abs=1e-7), name
    assert oracle.weight_error(oracle.load(tmp_path / "unbroken"), tmp_path / "resumed") < 1e-4


@pytest.mark.parametrize("saves_it", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_without_the_optimizer_adam_starts_afresh(tiny_model, tmp_path, saves_it):
    model, trained = tiny_model(), oracle.load(tiny_model())
    for samples in ROLLOUTS:
        papers.train(trained, [samples])
    saving = "" if saves_it else "--no-save-optim --save unused"
    loading = "--no-load-optim" if saves_it else ""
    ranks.train(model, f"{TWO_STEPS} {TP} {saving}", ROLLOUTS[:1], save=tmp_path / "saved")
    ranks.train(
        model, f"{TWO_STEPS} {loading}", ROLLOUTS[1:], tmp_path / "export", resume=tmp_path / "saved", first=1
    )
    assert oracle.weight_error(trained, tmp_path / "export") < 1e-4


def _train_on_while_saving(setup, folder):
    """The background thread is held up until the weights have changed."""
    import threading

    from slimerl_megatron.trainer import MegatronTrainer

    rank, changed = MegatronTrainer(setup), threading.Event()
    rank.saver.submit(changed.wait)
    rank.save(folder)
    for shard in rank.models["policy"].shards:
        shard.data.zero_()
    early = rank.finish_save(wait=False)
    changed.set()
    return early, rank.finish_save(wait=True)


def test_a_background_save_holds_the_weights_of_its_moment(tiny_model, tmp_path):
    setup = ranks.set_up(tiny_model(), f"{TP} --async-save", 1)
    assert ranks.on_ranks(2, _train_on_while_saving, setup, tmp_path / "saved") == (False, True)
    ranks.train(tiny_model(), "", [], tmp_path / "export", resume=tmp_path / "saved")
    assert oracle.weight_error(oracle.load(tiny_model()), tmp_path / "export") == 0


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_files_of_every_format_version_still_load(tmp_path, version):
    """Each checkpoint is one GRPO step on the dump, saved at TP 2. Never write these files anew."""
    checkpoint = read_checkpoint(latest_folder(FIXTURES.with_name(f"version_{version}") / "checkpoint"))
    assert (checkpoint.rollout_id, checkpoint.steps, checkpoint.format_version) == (0, 1, version)
    assert "random" in checkpoint.data_state()
    samples = load_dump(FIXTURES / "rollout_0.pt")
    ranks.train(FIXTURES / "model", "--no-use-tis", [samples], tmp_path, resume=checkpoint.folder, first=1)
    for sample in samples:
        sample.rollout_log_probs = None  # the stored step had no importance weights
    trained, _ = oracle.grpo(FIXTURES / "model", [samples, samples])
    assert oracle.weight_error(trained, tmp_path) < 1e-4


def test_a_saved_gradient_norm_holds_another_layout_to_it(tiny_model, tmp_path):
    model, pattern = tiny_model(), tmp_path / "norm-{rollout_id}.pt"
    ranks.train(model, f"--ci-save-grad-norm {pattern}", ROLLOUTS)
    assert len(ranks.train(model, f"--ci-load-grad-norm {pattern} {TP}", ROLLOUTS)) == 2
    with pytest.raises(SlimerlError, match="step 0 has a norm of"):
        ranks.train(model, f"--ci-load-grad-norm {pattern}", ROLLOUTS[::-1])
    (tmp_path / "norm-0.pt").write_text("the user's")
    with pytest.raises(SlimerlError, match="holds no gradient norm"):
        ranks.train(model, f"--ci-save-grad-norm {pattern}", ROLLOUTS)
    assert (tmp_path / "norm-0.pt").read_text() == "the user's"
