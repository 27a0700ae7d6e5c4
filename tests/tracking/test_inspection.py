import pytest
import torch

from slimerl.rollout.inspection import show_dump
from slimerl.types.errors import UsageError
from slimerl.types.sample import Sample, Status
from testkit import tiny


def dump(path, samples):
    torch.save({"rollout_id": 0, "samples": [sample.to_dict() for sample in samples]}, path)
    return path


def test_model_output_stays_text(tmp_path, capsys, make_sample, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    samples = [
        make_sample(
            "[red]x[/blue] :smile: \x1b[2J", reward={"pred": "4", "acc": 1}, label="[b]4", group_index=7
        ),
        make_sample("hidden", reward={"pred": "5", "acc": 0}, group_index=8),
    ]
    show_dump(dump(tmp_path / "0.pt", samples), groups=1)
    shown = capsys.readouterr().out
    for expected in (
        "2 groups, mean acc 0.5",
        "group 7, label [b]4",
        r"[red]x[/blue] :smile: \x1b[2J",
        "1 more",
    ):
        assert expected in shown
    assert "\x1b" not in shown
    assert "hidden" not in shown


def test_a_tokenizer_shows_the_masked_tokens(tmp_path, capsys):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tokens = tokenizer.encode("2+2?call=4.<eos>")
    sample = Sample(
        tokens=tokens, response_length=8, loss_mask=[1, 1, 1, 1, 0, 0, 1, 1], status=Status.COMPLETED
    )
    show_dump(dump(tmp_path / "0.pt", [sample]), str(tmp_path))
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "<bos>2+2?",
        "no reward, completed, 6 of 8 tokens trained",
        "call⟦=4⟧.<eos>",
    ]
    show_dump(tmp_path / "0.pt")
    assert "Give --hf-checkpoint" in capsys.readouterr().out


def test_what_is_not_a_dump_is_refused(tmp_path):
    (tmp_path / "text.pt").write_text("hello")
    for path in (tmp_path / "text.pt", tmp_path / "missing.pt", dump(tmp_path / "empty.pt", [])):
        with pytest.raises(UsageError, match=path.name):
            show_dump(path)
