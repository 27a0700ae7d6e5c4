"""slime's own launch scripts, as dry runs. They are not in this repository; without them, this skips."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest

import slimerl
from slimerl.compat.flags import parse
from slimerl.launch import preview

LAUNCHES = Path(__file__).parents[3] / "shared/data/slime-launches.jsonl"
TOO_FEW_GPUS = "scripts/run-glm4.7-30B-A3B.sh"
REFUSED = {  # by a part of the script's name
    "glm5": "sparse attention",
    "mooncake": "prefill split",
    # It asks for PP 2 and EP 8 on 8 GPUs. slime hands those to Megatron's initialize_model_parallel, which
    # raises too. With the second node that it needs, it passes.
    TOO_FEW_GPUS: "need a multiple of 16",
}


@pytest.mark.e2e
@pytest.mark.slow
@pytest.mark.skipif(not LAUNCHES.exists(), reason="slime's launches are absent")
def test_each_passes_or_is_refused_by_name(tmp_path, monkeypatch):
    server_flags = {}  # SGLang's parser takes seconds, so it gets them all at once
    check = preview.check_server_flags
    monkeypatch.setattr(preview, "check_server_flags", lambda flags, unset: server_flags.update(flags))
    for number, job in enumerate(map(json.loads, LAUNCHES.read_text().splitlines())):
        for name, content in job["files"].items():
            (path := tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        monkeypatch.chdir(tmp_path / str(number))
        monkeypatch.syspath_prepend(tmp_path / str(number))
        sys.modules.pop("stub", None)
        cause = next((why for names, why in REFUSED.items() if re.search(names, job["script"])), None)
        flags = [*job["flags"], "--dry-run", "--device", "cuda"]
        with pytest.raises(slimerl.UsageError, match=cause) if cause else contextlib.nullcontext():
            slimerl.train(flags, asynchronous=job["asynchronous"])
        if job["script"] == TOO_FEW_GPUS:
            slimerl.train([*flags, "--actor-num-nodes", "2"])
    check(server_flags)


def test_a_file_of_roles_gives_each_its_rate(tmp_path):
    def rates(roles, *flags):
        (path := tmp_path / "roles.yaml").write_text(f"megatron: {roles}")
        options = parse(["--hf-checkpoint", "m", "--megatron-config-path", str(path), *flags]).optimizer
        return options.lr, options.critic_lr

    assert rates(
        "[{role: critic, overrides: {lr: 1e-5}}, {role: actor, overrides: {lr: 2e-6}}]", "--lr", "1"
    ) == (2e-6, 1e-5)
    assert rates("[{role: actor, overrides: {lr: 2e-6}}]", "--lr", "1") == (2e-6, 1)
    for roles, message in (
        ("[{role: actor, overrides: {seed: 1}}]", "only lr, not seed"),
        ("7", "must hold"),
    ):
        with pytest.raises(slimerl.UsageError, match=message):
            rates(roles)
