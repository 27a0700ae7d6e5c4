"""Compares a delta with a whole update in SGLang's own models: `python -m tests.engine.loaders CASE...`.

A case is a checkpoint's folder and SGLang's flags. Its two TP ranks are forked after the imports, and build
the model with no server around it. It prints a line for each case. If the checkpoint has a multi-token
prediction layer, they build the draft too, which must get that layer through the policy's loader.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from slimerl_sglang.imports import import_sglang

RANKS = 2


def every_tensor(model):
    """Return the bytes of the parameters, the buffers, and what loaders derive from them."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for prefix, module in model.named_modules():
        tensors |= {f"{prefix}.{name}": x for name, x in vars(module).items() if isinstance(x, torch.Tensor)}
    return {name: x.detach().flatten().clone().view(torch.uint8) for name, x in tensors.items()}


def build(folder, flags, rank):
    architecture = read_architecture(folder)
    ours = {"model-path": (str(folder),), "tp-size": (str(RANKS),), "load-format": ("dummy",)}
    ours["dtype"] = ("bfloat16",)
    ours["skip-tokenizer-init"] = ()
    argv = as_argv(server_flags({}, device="cpu", context=64, model=architecture, ours=ours))
    replace_kernels(_model_file(folder))
    dtype_hooks.register()
    gemma_hooks.register(_model_file(folder), decode_kernels=True)
    _register_config(_model_file(folder))
    settings = prepare_server_args([*argv, *flags])
    # Nothing is generated, so what follows the building of the model is skipped.
    ModelRunner.alloc_memory_pool = lambda runner: None
    ModelRunner.init_attention_backends = lambda runner: None
    ModelRunner.init_cuda_graphs = lambda runner: None
    ModelRunner.max_total_num_tokens = 0
    one_batch.get_tokenizer = lambda *args, **kwargs: None
    runner, _ = one_batch.load_model(settings, SimpleNamespace(nccl_port=0), gpu_id=rank, tp_rank=rank)
    return runner.torch_runner.model, settings


def build_draft(settings):
    config = ModelConfig.from_server_args(settings, is_draft_model=True)
    return get_model(model_config=config, load_config=LoadConfig("auto"), device_config=DeviceConfig("cpu"))


def check_draft(model, draft, tensors, prefix):
    """Check that one unit a call, given to the policy, leaves the draft as a checkpoint does."""
    draft.load_weights(list(tensors.items()))
    expected = every_tensor(draft)
    draft.load_weights([(name, torch.zeros_like(x)) for name, x in tensors.items()])
    addresses = [parameter.data_ptr() for parameter in draft.parameters()]
    connect(model, draft, prefix)
    together = [(name, x) for name, x in tensors.items() if "_a_proj" in name]
    model.load_weights(together)
    for name in tensors.keys() - dict(together).keys():
        model.load_weights([(name, tensors[name])])
    found = every_tensor(draft)
    assert not (wrong := [name for name in expected if not torch.equal(found[name], expected[name])]), wrong
    assert addresses == [parameter.data_ptr() for parameter in draft.parameters()]


def compare(folder, flags, rank):
    model, settings = build(folder, flags, rank)
    old = {name: x.bfloat16() for name, x in load_file(folder / "model.safetensors").items()}
    new = nudged(old, 0.1)
    layer = read_architecture(folder).mtp
    draft = None
    if layer and any(name.startswith(layer.prefix) for name in old):
        draft = build_draft(settings)
        check_draft(
            model, draft, {name: x for name, x in old.items() if name.startswith(layer.prefix)}, layer.prefix
        )
    both = torch.nn.ModuleList([model, draft]) if draft else model
    receiver = DeltaReceiver(model, draft)

    def load_whole(tensors):
        model.load_weights([(name, x.clone()) for name, x in tensors.items()])
        return every_tensor(both)

    expected = load_whole(new)
    for mode in (torch.no_grad, torch.inference_mode):
        before = load_whole(old)
        receiver.seal("old")
        delta = delta_of(old, new)
        assert len(delta) < len(flat(old)) / 2
        with mode():
            assert receiver.open("old", [int(checksum(delta))]) is None
            model.load_weights([(DELTA_TENSOR, delta)])
            assert (refusal := receiver.close("new")) is None, refusal
        after = every_tensor(both)
        assert not (wrong := [name for name in expected if not torch.equal(after[name], expected[name])]), (
            wrong
        )
        assert sum(not torch.equal(before[name], after[name]) for name in after) > len(after) / 2


def run(case):
    folder, *flags = case.split()
    with tempfile.TemporaryDirectory() as meeting:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{meeting}/store"
        ranks = [multiprocessing.Process(target=compare, args=(Path(folder), flags, i)) for i in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
            rank.kill()
    print("equal:" if all(rank.exitcode == 0 for rank in ranks) else "failed:", case, flush=True)


if __name__ == "__main__":
    import_sglang()
    from types import SimpleNamespace

    import torch
    from safetensors.torch import load_file
    from sglang.benchmark import one_batch
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_loader import get_model
    from sglang.srt.server_args import prepare_server_args

    from slimerl.algorithms.weight_delta import checksum
    from slimerl.config.hub import read_architecture
    from slimerl.plan.server_flags import as_argv, server_flags
    from slimerl.types.delta import DELTA_TENSOR
    from slimerl_sglang import dtype_hooks, gemma_hooks
    from slimerl_sglang.cpu_adapter import replace_kernels
    from slimerl_sglang.delta_receiver import DeltaReceiver
    from slimerl_sglang.draft_updates import connect
    from slimerl_sglang.server import _model_file, _register_config
    from testkit.deltas import delta_of, flat, nudged

    import sglang.srt.models.registry  # isort: skip  # noqa: F401 (so that no rank imports the models again)

    for case in sys.argv[1:]:
        run(case)
