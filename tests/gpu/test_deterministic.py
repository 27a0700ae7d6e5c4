"""With --deterministic a run on a GPU repeats, whatever the timing."""

from concurrent.futures import ThreadPoolExecutor

from tests.e2e.repeats import assert_same_run, repeatable
from tests.gpu.jobs import ENGINE, MARKS, model

pytestmark = MARKS


def test_ten_steps_repeat(tmp_path):
    flags = f"--colocate --actor-num-gpus-per-node 1 --lr 1e-3 {ENGINE} --sglang-attention-backend triton"
    checkpoint, folders = model(tmp_path), (tmp_path / "a", tmp_path / "b")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda folder: repeatable(checkpoint, folder, 10, flags), folders))
    assert_same_run(checkpoint, *folders, 10)
