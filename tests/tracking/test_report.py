import re

import pytest

from slimerl.config.options import TrackingOptions
from slimerl.tracking.history import read_history
from slimerl.tracking.report import write_comparison, write_report
from slimerl.tracking.summaries import Summary
from slimerl.tracking.tracker import Tracker
from slimerl.types.errors import UsageError
from tests.tracking.page import Page

MARKUP = '</pre><script>alert(1)</script><img src="x.png">'


@pytest.fixture
def tracker(tmp_path):
    return Tracker(TrackingOptions(), tmp_path, "run1", {"hf_checkpoint": MARKUP})


def test_curves_take_the_last_value_of_a_step_and_survive_half_a_line(tracker, tmp_path):
    for step in range(70):
        tracker.log({"rollout/step": step, "rollout/raw_reward": float("nan") if step == 30 else 0.25})
    tracker.log({"rollout/step": 69, "rollout/raw_reward": 0.75})
    tracker.log({"eval/step": 0, "eval/a": 0.5, "eval/a-pass@2": 0.6, "eval/a/invalid_rewards": 0})
    tracker.log({"train/step": 0, "train/grad_norm": float("inf")})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"rollout/step": 70, "rollout/raw_re')
    page = Page(write_report(tmp_path))
    assert page.tags.count("svg") == 3
    for expected in ("70 rollouts", "Reward 0.25 → 0.75", "Evaluation: a 0.5 → 0.5", "pass@2"):
        assert expected in page.text
    assert all(link.startswith("#") for link in page.links)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"perf/rollout_time": 5}, "Generating and scoring 10.0 s 5 s 50.0%"),
        ({"perf/rollout_time": 9, "perf/train_wait_time": 5}, "Waiting for rollouts 10.0 s 5 s 50.0%"),
    ],
)
def test_the_phases_add_up_to_the_steps(tracker, tmp_path, times, expected):
    for step in range(2):
        tracker.log({"rollout/step": step, "perf/step_time": 10, "perf/train_time": 4} | times)
    assert f"{expected} Training 8.0 s 4 s 40.0% Other 2.0 s 1 s 10.0%" in Page(write_report(tmp_path)).text


def test_sampling_for_the_check_counts_as_part_of_an_update(tracker, tmp_path):
    tracker.log({"rollout/step": 0, "perf/step_time": 4, "perf/update_weights_time": 1, "perf/probe_time": 2})
    assert "Weight updates 3.0 s 3 s 75.0%" in Page(write_report(tmp_path)).text


def test_what_a_model_or_a_user_wrote_stays_text(tracker, tmp_path, characters, make_sample):
    sample = make_sample(MARKUP, "tool\x1b", "\ud800", prompt=MARKUP, label=MARKUP, reward=1)
    tracker.keep_samples(0, Summary(None, [[sample]]), characters)
    tracker.event("engine_restart", MARKUP, 3)
    output = write_report(tmp_path, tmp_path / "page.html")
    page = Page(output)
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(MARKUP) == 6
    assert "3 Engine restart" in page.text
    assert r'<span class="masked">tool\x1b</span>' in output.read_text()


@pytest.mark.parametrize("line", ["{oops", "[1]", '{"train/loss": 1}'])
def test_a_damaged_line_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_text(f'{{"train/step": 0}}\n{line}\n')
    with pytest.raises(UsageError, match=r"metrics\.jsonl, line 2"):
        write_report(tmp_path)


def test_wrong_paths_are_refused(tracker, tmp_path):
    with pytest.raises(UsageError, match=r"has no metrics\.jsonl"):
        write_report(tmp_path / "other")
    with pytest.raises(UsageError, match="cannot write"):
        write_report(tmp_path, tmp_path / "other" / "page.html")


@pytest.mark.parametrize(
    ("error", "words"),
    [(UsageError(MARKUP), f"Failed .* {re.escape(MARKUP)}"), (KeyboardInterrupt(), "Stopped .* interrupted")],
)
def test_it_says_how_the_run_ended(tracker, tmp_path, error, words):
    assert "did not record how it ended" in Page(write_report(tmp_path)).text
    with pytest.raises(type(error)), tracker.recording_the_end():
        assert "Still running, or killed" in Page(write_report(tmp_path)).text
        raise error
    assert re.search(words, Page(write_report(tmp_path)).text)


def test_runs_are_compared_by_results_options_and_curves(tmp_path):
    folders = [tmp_path / "a/run", tmp_path / "b/run"]
    for folder, lr, reward in zip(folders, (0.1, 0.2), (0.25, 0.75), strict=True):
        tracker = Tracker(TrackingOptions(), folder, "id", {"lr": lr, "seed": 4321})
        tracker.log({"rollout/step": 0, "rollout/raw_reward": reward, f"rollout/reward/{MARKUP}": 1})
    tracker.log({"rollout/step": 0, "rollout/truncated_ratio": 0.5})
    page = Page(write_comparison(folders))
    for expected in (
        "a/run b/run",
        "rollout/raw_reward 0.25 0.75",
        "lr 0.1 0.2",
        "b/run 50% of recent samples",
    ):
        assert expected in page.text
    assert "4321" not in page.text
    assert (page.tags.count("svg"), page.tags.count("script")) == (3, 0)
    with pytest.raises(UsageError, match="name each run once"):
        write_comparison([folders[0], folders[0]])


def test_a_supervised_run_shows_its_loss_and_no_reward(tmp_path, characters, make_sample):
    tracker = Tracker(TrackingOptions(), tmp_path, "id", {"loss_type": "sft_loss"})
    for step in range(32):
        loss = 4 / (step + 1)
        tracker.log(
            {"train/step": step, "train/loss": loss, "train/entropy_loss": loss, "train/grad_norm": loss}
        )
        tracker.log({"rollout/step": step, "rollout/raw_reward": 0, "perf/step_time": 1})
    tracker.keep_samples(0, Summary(None, [[make_sample("an answer", reward=0)]]), characters)
    text = Page(write_report(tmp_path)).text
    for expected in ("32 rollouts", "Loss 4 → 0.125", "Nothing stands out", "an answer"):
        assert expected in text
    assert "reward" not in text


def test_a_resume_from_an_earlier_checkpoint_takes_the_later_steps_out_of_the_curves(tracker, tmp_path):
    def run(rollouts, value):
        for rollout_id in rollouts:
            for step in (2 * rollout_id, 2 * rollout_id + 1):
                tracker.log({"train/step": step, "train/grad_norm": value})
            tracker.log({"rollout/step": rollout_id, "rollout/raw_reward": value})
            if rollout_id % 2:
                tracker.log({"eval/step": rollout_id + 1, "eval/held": value})

    run(range(6), 0.25)
    tracker.log({"eval/step": 2, "eval/held": 0.25})
    assert list(read_history(tmp_path).metrics["eval/held"]) == [2, 4, 6]
    run([2], 0.75)
    assert read_history(tmp_path).metrics == {
        "train/grad_norm": {0: 0.25, 1: 0.25, 2: 0.25, 3: 0.25, 4: 0.75, 5: 0.75},
        "rollout/raw_reward": {0: 0.25, 1: 0.25, 2: 0.75},
        "eval/held": {2: 0.25},
    }
