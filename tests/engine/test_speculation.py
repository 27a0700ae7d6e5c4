"""A real engine that speculates on a CPU. tests/gpu/test_speculation.py asks the same under CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit import tiny
from testkit.scripted_engine import decode
from tests.e2e.harness import Server
from tests.engine import sampled, speculating

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

LARGEST_GAP = 1e-3


@pytest.fixture(scope="module")
def speculating_engine(tiny_model, tmp_path_factory):
    with speculating.server(tiny_model(), tmp_path_factory.mktemp("engine"), "--device cpu") as server:
        yield server.ready()
        assert server.request("/flush_cache?timeout=10", {})[0] == 200  # an idle engine dies of a leaked slot


def test_samples_are_the_policys_and_a_greedy_shortcut_is_found(speculating_engine, tiny_model):
    speculating.assert_only_the_shortcut_fails(speculating_engine, tiny_model(), LARGEST_GAP)


def test_each_token_has_its_own_sampling_mask(speculating_engine, tiny_model):
    speculating.assert_masks_follow_their_tokens(speculating_engine, tiny_model(), LARGEST_GAP)


def test_nothing_follows_a_stop_even_near_the_cap(speculating_engine):
    speculating.assert_nothing_follows_a_stop(speculating_engine, decode)


def test_penalties_and_lists_of_log_probs_get_no_drafts(speculating_engine):
    speculating.assert_no_drafts_where_draws_depend_on_more(speculating_engine)


def test_a_request_can_fill_the_context(speculating_engine):
    speculating.assert_the_context_can_be_filled(speculating_engine, tiny.SIZES["max_position_embeddings"])


def test_a_request_that_moves_goes_on_with_the_same_text(speculating_engine):
    """The dispatcher moves a request by aborting it, and sending its tokens again."""
    engine = speculating_engine
    prompt, _, _ = speculating.learnt_text(engine)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(speculating.greedy, engine, prompt, [{"max_new_tokens": 400}])
        speculating.greedy(engine, prompt, [{"max_new_tokens": 4}])
        engine.request("/abort_request", {"abort_all": True})
        (aborted,) = running.result()
    assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
    (rest,) = speculating.greedy(engine, prompt + aborted["output_ids"], [{"max_new_tokens": 4}])
    moved = aborted["output_ids"] + rest["output_ids"]
    (whole,) = speculating.greedy(engine, prompt, [{"max_new_tokens": len(moved)}])
    assert len(moved) > 4 and moved == whole["output_ids"]


def test_a_request_that_outgrows_the_cache_ends_at_its_length(tiny_model, tmp_path):
    flags = "--device cpu --speculate always --sglang-max-total-tokens 100"
    with Server(tiny_model(), tmp_path, flags=flags) as server:
        for prompt, gained in ((40, 28), (90, 1)):
            reply = sampled.generate(server.ready(), [5] * prompt, max_new_tokens=80, ignore_eos=True)
            assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": gained}
