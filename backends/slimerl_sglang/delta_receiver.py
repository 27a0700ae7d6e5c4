"""Lets one rank of an engine take a delta, but only onto the weights that the delta was made from.

After each update the driver names the weights, and the rank notes a checksum of each parameter. A delta
is taken only if that name and those checksums still hold. Its parts then arrive like any other buckets.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from slimerl.algorithms.weight_delta import checksum, decode
from slimerl.types.delta import DELTA_TENSOR
from slimerl_sglang.sparse_load import load_changes, transform_before_copying


class DeltaReceiver:
    """Answers the driver's steps. `open` and `close` return why the engine needs all weights, if it does."""

    def __init__(self, model: nn.Module, draft: nn.Module | None = None) -> None:
        """`draft` is a second model to which the model's `load_weights` passes tensors on."""
        self._model = nn.ModuleDict({"policy": model, "draft": draft}) if draft else model
        self._name: str | None = None  # of the weights; None while a delta is open
        self._checksums: dict[str, int] = {}  # by parameter
        self._arrived: dict[int, bool] = {}  # by the checksum of each part of the open delta
        self._failure: str | None = "it has no open delta"
        transform_before_copying(model)
        self._load_whole = model.load_weights
        model.load_weights = self._load_weights  # type: ignore[assignment]

    def seal(self, name: str) -> None:
        """Note that the model now holds all of the weights with this name."""
        self._name = name
        self._checksums = self._checksums_now()
        self._failure = "it has no open delta"

    def open(self, base: str, checksums: list[int]) -> str | None:
        """Prepare for the parts with these checksums, which apply to the weights named `base`."""
        name = self._name
        self._name = None
        self._arrived = dict.fromkeys(checksums, False)
        self._failure = self._changed_since_sealing() if name == base else "it holds other weights"
        return self._failure

    def read(self, paths: list[str]) -> None:
        """Take the open delta's parts from files. A failure waits for `close`."""
        device = next(self._model.parameters()).device
        for path in paths:
            try:
                self._apply(torch.from_numpy(np.fromfile(path, np.uint8)).to(device))
            except OSError as error:
                self._failure = f"it cannot read {path}: {error.strerror}"

    def close(self, name: str) -> str | None:
        """Give the weights their new name, if every part of the open delta was applied."""
        if self._failure:
            return self._failure
        if not all(self._arrived.values()):
            return "a part of the delta did not arrive"
        self.seal(name)
        return None

    def _load_weights(self, weights: Iterable[tuple[str, Tensor]], *args: object, **kwargs: object) -> object:
        if isinstance(weights, list) and [name for name, _ in weights] == [DELTA_TENSOR]:
            self._apply(weights[0][1])
            return None
        self._name = None
        self._failure = "it was given other weights meanwhile"
        return self._load_whole(weights, *args, **kwargs)  # type: ignore[operator]

    def _apply(self, part: Tensor) -> None:
        """Apply one part. A failure waits for `close`, since other engines share the broadcast."""
        if self._failure:
            return
        digest = int(checksum(part))
        if digest not in self._arrived:
            self._failure = "a part of the delta arrived damaged"
            return
        self._arrived[digest] = True  # it comes again if its broadcast starts over, which does no harm
        try:
            load_changes(self._model, self._load_whole, decode(part))  # type: ignore[arg-type]
        except Exception as error:  # the whole update that follows mends whatever was written
            self._failure = f"{type(error).__name__}: {error}"

    def _changed_since_sealing(self) -> str | None:
        for name, digest in self._checksums_now().items():
            if digest != self._checksums.get(name):
                return f"its {name} has changed since the last update"
        return None

    def _checksums_now(self) -> dict[str, int]:
        parameters = dict(self._model.named_parameters())
        digests = [checksum(parameter) for parameter in parameters.values()]
        return dict(zip(parameters, map(int, digests), strict=True))
