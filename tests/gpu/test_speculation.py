"""A real engine that speculates under CUDA graphs, and the kernels of its rounds when they are compiled."""

import re

import pytest

from testkit.scripted_engine import decode
from tests.engine import rounds, speculating
from tests.gpu.jobs import MARKS, SHAPE, model

pytestmark = MARKS

LARGEST_GAP = 0.5  # of any one token, in bf16 at a low temperature. One from the wrong row is further off


def test_an_engine_under_graphs(tmp_path):
    checkpoint = model(tmp_path)
    flags = "--device cuda --sglang-cuda-graph-max-bs-decode 256 --sglang-disable-prefill-cuda-graph"
    with speculating.server(checkpoint, tmp_path / "engine", flags) as engine:
        engine.ready()
        speculating.assert_only_the_shortcut_fails(engine, checkpoint, LARGEST_GAP)
        speculating.assert_masks_follow_their_tokens(engine, checkpoint, LARGEST_GAP)
        speculating.assert_nothing_follows_a_stop(engine, decode)
        speculating.assert_no_drafts_where_draws_depend_on_more(engine)
        speculating.assert_the_context_can_be_filled(engine, SHAPE["max_position_embeddings"])
        assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", engine.output)) == {"True"}


@pytest.mark.parametrize(("requests", "rows"), [(1, 8), (37, 37), (200, 512), (1100, 1500)])
def test_rounds_give_what_plain_decoding_gives(requests, rows):
    assert rounds.against_plain_decoding(requests, rows, device="cuda") >= 1


def test_two_tables_that_see_the_same_stay_equal():
    assert rounds.tables_are_equal_in_any_order(device="cuda")


@pytest.mark.parametrize("repeats", [0.0, 0.4, 0.9])
def test_drafts_come_true_as_often_as_their_chances_say(repeats):
    chance, hits = rounds.chances_and_hits(repeats, device="cuda")
    assert chance == pytest.approx(hits, abs=0.05)
    assert hits > repeats - 0.07
