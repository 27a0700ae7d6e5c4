"""Speculation's kernels in Triton's interpreter, and its choice of how many drafts to send."""

import numpy as np
import pytest

from slimerl.config.hub import read_architecture
from slimerl_sglang.speculation.budget import WhilePaying
from slimerl_sglang.speculation.cost import Card, Load, PassCost
from testkit import released
from tests.engine import rounds

H200 = Card(bytes_a_second=4.1e12, flops_a_second=640e12)
GRAPHS = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 1025, 32)]
USUAL = [0, 140, 80, 40, 20, 10, 5, 2]  # levels of one request's drafts


@pytest.mark.slow
def test_rounds_give_what_plain_decoding_gives(interpreted):
    assert interpreted(rounds.against_plain_decoding, 9, 24) > 1.2


@pytest.mark.parametrize(("spare", "rows"), [(1, [2, 1, 1]), (3, [3, 2, 1]), (30, [4, 4, 1])])
def test_the_likeliest_drafts_get_the_spare_rows(interpreted, spare, rows):
    assert interpreted(rounds.rows_of_each, spare) == rows


def test_two_tables_that_see_the_same_stay_equal_and_hold_only_tokens(interpreted):
    assert interpreted(rounds.tables_are_equal_in_any_order)


@pytest.mark.slow
def test_drafts_come_true_as_often_as_their_chances_say(interpreted):
    chance, hits = interpreted(rounds.chances_and_hits, 0.4)
    assert chance == pytest.approx(hits, abs=0.05)
    assert hits > 0.33


def rows_after(folder, load, levels=USUAL, accepted_share=1.0, name="qwen3-1.7B"):
    model = read_architecture(released.config_only(folder / name, name))
    budget = WhilePaying(GRAPHS, PassCost(model=model, card=H200, ranks=1, weight_bytes=2, cache_bytes=2))
    accepted = accepted_share * load.requests * levels[1] / 255
    for _ in range(30):
        budget.survey(np.tile(levels, (load.requests, 1)), sent=load.requests, accepted=accepted)
    return budget.rows(load)


def test_few_requests_or_long_contexts_get_drafts_and_many_short_ones_none(tmp_path):
    assert rows_after(tmp_path, Load(requests=8, keys=8 * 4000)) >= 32
    assert rows_after(tmp_path, Load(requests=256, keys=256 * 2000)) >= 512
    assert rows_after(tmp_path, Load(requests=512, keys=512 * 50)) == 512


def test_no_draft_is_sent_when_the_table_has_none_or_they_are_all_rejected(tmp_path):
    load = Load(requests=200, keys=200 * 2000)
    assert rows_after(tmp_path, load, levels=[0] * 8) == 200
    assert rows_after(tmp_path, load, accepted_share=0) == 200


def test_a_few_requests_get_fewer_drafts_where_each_would_read_more_experts(tmp_path):
    load = Load(requests=2, keys=2000)
    assert rows_after(tmp_path, load, name="qwen3-30B-A3B") < rows_after(tmp_path, load, name="qwen3-8B")


def test_more_requests_than_the_largest_graph_get_no_drafts(tmp_path):
    assert rows_after(tmp_path, Load(requests=1500, keys=1500 * 2000)) == 1500
