"""A resume in other prompts than those of its checkpoint."""

from pathlib import Path

import pytest

from slimerl.checkpoint.folders import latest_folder, read_checkpoint
from slimerl.config.options import DataOptions
from slimerl.data.pending import PendingGroups
from slimerl.data.source import PromptSource
from slimerl.types.errors import UsageError


@pytest.fixture
def source(write, load):
    def build(letters, name="rows.jsonl", **options):
        path = write([{"input": letter} for letter in letters], name)
        return PromptSource(load(path), DataOptions(prompt_data=(path,), **options), 1)

    return build


def resumed(before, after):
    """The next two prompts, after four were trained."""
    before.get_samples(4)
    after.check_prompts(state := before.state_dict())
    after.load_state_dict(state)
    return "".join(group[0].prompt for group in after.get_samples(2))


@pytest.mark.parametrize(
    ("letters", "options"),
    [("xyabcdef", {}), ("abcde", {}), ("bacdef", {}), ("abcdef", {"rollout_shuffle": True})],
)
def test_a_change_is_refused(source, letters, options):
    with pytest.raises(UsageError, match=f"6 rows then, and {len(letters)} now.*--on-changed-prompts"):
        resumed(source("abcdef", "old.jsonl"), source(letters, **options))


@pytest.mark.parametrize(("choice", "expected"), [("restart", "xy"), ("continue", "cd")])
def test_there_are_two_ways_to_go_on(source, choice, expected, caplog):
    assert resumed(source("abcdef", "old.jsonl"), source("xyabcdef", on_changed_prompts=choice)) == expected
    assert "the prompts have changed" in caplog.text


def test_another_format_or_rows_at_the_end_move_nothing(source):
    after = source("abcdefgh", "rows.parquet", on_changed_prompts="restart")
    assert resumed(source("abcdef"), after) == "ef"
    with pytest.raises(UsageError, match="other prompts"):
        resumed(source("abcdef", "old.jsonl", rollout_shuffle=True), source("abcdefgh", rollout_shuffle=True))


def test_a_checkpoint_of_version_2_still_knows_its_prompts(source):
    """It was saved with "a" and "b" trained and "c" drawn, out of "abcdef"."""
    state = read_checkpoint(
        latest_folder(Path(__file__).parents[1] / "fixtures/version_2/checkpoint")
    ).data_state()
    pending = PendingGroups(source("abcdef"))
    pending.source.check_prompts(state)
    pending.restore(0, state)
    assert [group[0].prompt for group in pending.draw(1, 2)] == ["c", "d"]
    with pytest.raises(UsageError, match="other prompts"):
        source("abcdeg", "other.jsonl").check_prompts(state)
