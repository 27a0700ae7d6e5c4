"""Runs the code of docs/how-to/curriculum.md, with scripted engines and ranks in place of a cluster."""

import re
from pathlib import Path

import pytest

import slimerl
from slimerl import Sample
from slimerl.launch.keywords import sort_keywords
from slimerl.loops import synchronous
from slimerl.loops.run import drive
from testkit.stack import in_a_loop

PAGE = Path(__file__).parents[2] / "docs/how-to/curriculum.md"
TASK, SCHEDULE, SKIPPING = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
ROWS = [{"input": f"This is row {row:05}:", "label": row} for row in range(4)]


@pytest.fixture
def trained(stack, monkeypatch):
    """Run an example, and return the set and the row of each group that each step trained."""

    def run_example(code, flags):
        steps = []

        @in_a_loop
        async def train(callbacks=(), **keywords):
            def note(report):
                steps.append([(sample.set_name, sample.row) for sample in report.samples[::2]])

            objects, options = sort_keywords(keywords | {"callbacks": [*callbacks, note]})
            assert not options
            async with stack(flags, objects=objects) as run:
                await drive(run.parts, synchronous.train)

        monkeypatch.setattr(slimerl, "train", train)
        given = {"easy_rows": ROWS, "hard_rows": ROWS, "options": {}, "slimerl": slimerl}
        exec(code, given | {"reward": lambda sample: float(sample.label < 2)})
        return steps

    return run_example


def test_the_task_passes_a_dry_run(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(TASK, names)
    assert names["reward"](Sample(response=" 12\n3 +", label=12)) == 1
    assert names["reward"](Sample(response=" 12", label=1)) == 0
    assert names["reward"](Sample(response=" ?", label=1)) == 0
    names["options"] |= {"hf_checkpoint": str(tiny_model()), "dry_run": True}
    exec(SCHEDULE, names)
    exec(SKIPPING, names)


def test_the_share_of_hard_prompts_grows(trained):
    steps = trained(SCHEDULE, "--num-rollout 6 --rollout-batch-size 4")
    assert [sum(name == "hard" for name, _ in step) for step in steps] == [0, 1, 2, 3, 4, 4]


def test_solved_prompts_are_not_drawn_again(trained):
    steps = trained(SKIPPING, "--num-rollout 4 --rollout-batch-size 2")
    assert [[row for _, row in step] for step in steps] == [[0, 1], [2, 3], [2, 3], [2, 3]]
