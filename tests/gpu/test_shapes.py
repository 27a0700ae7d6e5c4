"""Each shape of Plan on a GPU is launched."""

import pytest

from tests.e2e.harness import Server
from tests.e2e.shape_job import launch
from tests.gpu.jobs import ENGINE, LARGEST_GAP, MARKS, model
from tests.shapes import launches

pytestmark = MARKS

LAUNCHES = launches("cuda")


@pytest.mark.parametrize("shape", LAUNCHES)
def test_a_shape_runs(tmp_path, monkeypatch, shape):
    checkpoint, flags = model(tmp_path), f"{LAUNCHES[shape]} --lr 1e-3 {ENGINE}"
    if "external" not in shape:
        return launch(shape, flags, checkpoint, tmp_path, largest_gap=LARGEST_GAP)
    with monkeypatch.context() as patch:
        patch.setenv("NCCL_HOSTID", "external")  # NCCL refuses two ranks of one host on one GPU
        server = Server(checkpoint, tmp_path / "engine", flags=f"--device cuda {ENGINE}")
    with server:
        launch(shape, flags, checkpoint, tmp_path, server.ready(), LARGEST_GAP)
        server.process.terminate()
        server.finish(143)
