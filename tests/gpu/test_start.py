"""What a start needs on a GPU: memory, kernels, and the same NCCL settings at both ends."""

from testkit import tiny
from tests.e2e.harness import assert_in_step, dumped, dumping, grpo, trained
from tests.gpu.jobs import ENGINE, LARGEST_GAP, MARKS, SHAPE, model

pytestmark = MARKS

TOP_P = "--rollout-top-p 0.9 --sglang-sampling-backend flashinfer --rollout-health-check-timeout 20"


def test_with_both_offloads_the_start_needs_no_more_memory_than_a_step(tmp_path):
    sizes = SHAPE | {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8}
    checkpoint = tiny.model(tmp_path / "model", **sizes | {"initializer_range": 0.01})
    flags = f"{grpo(checkpoint, tmp_path)} --colocate --offload --lr 1e-5 {ENGINE} {TOP_P}"
    run = trained(tmp_path / "run", flags, env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
    (start,), steps = run.series("memory/gpu_start_peak_gib"), run.series("memory/gpu_peak_gib")
    print(f"peak at the start {start:.3f} GiB, in a step {min(steps):.3f} GiB")
    assert start <= min(steps)
    assert "expandable_segments is taken out" in run.output and not run.records("events")
    assert_in_step(run, 3, LARGEST_GAP)


def test_a_broadcast_and_a_first_top_p_request(tmp_path):
    flags = f"{grpo(model(tmp_path), tmp_path)} --debug-single-gpu --rollout-num-gpus 1 --lr 1e-3"
    run = trained(tmp_path / "run", f"{flags} {ENGINE} {TOP_P}", script="train_async.py")
    assert not run.records("events")
    assert run.series("rollout/weights_unchecked") == [0, 0, 0]


def test_a_first_start_compiles_sglangs_kernels_side_by_side(tmp_path):
    cache = tmp_path / "kernels"
    flags = f"{grpo(model(tmp_path), tmp_path, 1)} --debug-rollout-only {ENGINE}"
    trained(tmp_path / "run", flags, env={"TVM_FFI_CACHE_DIR": str(cache)})
    starts = [source.stat().st_mtime for source in cache.glob("*/cuda.cu")]
    ends = [library.stat().st_mtime for library in cache.glob("*/*.so")]
    assert len(starts) == len(ends) == 5
    assert max(starts) < min(ends)


def test_a_deterministic_engine_samples_a_group_apart(tmp_path):
    flags = (
        f"{grpo(model(tmp_path), tmp_path, 1)} --debug-rollout-only {ENGINE} {dumping(tmp_path)} "
        "--sglang-enable-deterministic-inference --sglang-attention-backend triton"
    )
    trained(tmp_path / "run", flags)
    (samples,) = dumped(tmp_path, 1)
    assert len({tuple(sample.tokens) for sample in samples}) == 16
