"""Each shape of Plan on a CPU is launched. This file runs last, and leaves out those that have been."""

import pytest

from tests.e2e.harness import LAUNCHED
from tests.e2e.shape_job import launch
from tests.shapes import launches

pytestmark = pytest.mark.e2e

LAUNCHES = launches("cpu")


@pytest.mark.parametrize("shape", LAUNCHES)
def test_a_shape_runs(request, tiny_model, tmp_path, shape):
    if shape in LAUNCHED:
        pytest.skip(f"launched by {LAUNCHED[shape]}")
    server = request.getfixturevalue("engine") if "external" in shape else None
    launch(shape, LAUNCHES[shape], tiny_model(), tmp_path, server)
