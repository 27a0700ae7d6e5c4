"""A hub model's weights are fetched only if they are missing, and only then is a progress bar drawn."""

import json
from fnmatch import fnmatch

import huggingface_hub
import pytest
from huggingface_hub.utils import tqdm

from slimerl.config.hub import INDEX, SINGLE, local_folder

SHARDS = ["model-1.safetensors", "model-2.safetensors"]
SHARDED = {INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})} | dict.fromkeys(
    SHARDS, ""
)


@pytest.mark.parametrize(("files", "lost"), [({SINGLE: ""}, SINGLE), (SHARDED, SHARDS[1])])
def test_only_missing_weights_draw_a_bar(files, lost, tmp_path, monkeypatch, capsys):
    def snapshot_download(name, allow_patterns, tqdm_class):
        for file in (tqdm_class or tqdm)(files, desc="Fetching"):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (tmp_path / file).write_text(files[file])
        return tmp_path

    def draws_a_bar(weights):
        assert local_folder("owner/model", weights) == tmp_path
        return "Fetching" in capsys.readouterr().err

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert not draws_a_bar(weights=False)
    assert not (tmp_path / lost).exists()
    assert draws_a_bar(weights=True)
    assert not draws_a_bar(weights=True)
    (tmp_path / lost).unlink()  # as after a download that was cut short
    assert draws_a_bar(weights=True)
    assert (tmp_path / lost).exists()
