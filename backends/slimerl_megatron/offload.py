"""Parks the trainer's GPU memory on the host, through torch_memory_saver."""

import torch
from torch import Tensor

from slimerl.backend import Part

TAGS = {"weights": ("weights",), "optimizer": ("optimizer", "gradients")}


class Offloader:
    def __init__(self, tensors: dict[str, list[Tensor]], keep_host_buffers: bool) -> None:
        from torch_memory_saver import torch_memory_saver  # needs its library preloaded

        self.saver = torch_memory_saver
        self.saver.retain_cpu_backup = keep_host_buffers  # pinning them anew takes seconds each time
        moved = set()
        for tag, each in tensors.items():
            for storage in (tensor.untyped_storage() for tensor in each if tensor.is_cuda):
                if storage.data_ptr() in moved:
                    continue
                # Resizing moves a storage into the region while all views of it stay valid. This way the
                # region holds nothing that Megatron allocated only in passing.
                with self.saver.region(tag, enable_cpu_backup=tag != "gradients"):
                    storage.resize_(storage.nbytes() + 1)
                moved.add(storage.data_ptr())
                torch.cuda.empty_cache()

    def sleep(self, part: Part) -> None:
        torch.cuda.synchronize()
        for tag in TAGS[part]:
            self.saver.pause(tag)

    def wake(self, part: Part) -> None:
        for tag in TAGS[part]:
            self.saver.resume(tag)
