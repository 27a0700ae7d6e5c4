"""Brings the requests that SGLang has prefilled to the device: their states, and their prompts' text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slimerl_sglang.speculation.states import AUTHOR, CONTEXT, GROUP_MASK, NO_TOKEN, STATE, state_of
from slimerl_sglang.speculation.table import Table

# The table learns only a prompt's last tokens. An agent's whole history, at each turn, would flood it.
LEARNT_OF_A_PROMPT = 4096
REMEMBERED_PROMPTS = 4096


class Drafter:
    """Holds the table, and the state of each request slot."""

    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.table = Table(device, vocab)
        self.states = torch.zeros(slots, STATE.value, dtype=torch.int64, device=device)
        self._learnt_groups: dict[int, None] = {}  # the oldest first

    def admit(self, requests: Sequence[Any], slots: Tensor, first_tokens: Tensor) -> None:
        """Start these requests, whose prefill has just drawn `first_tokens`."""
        states = np.stack([state_of(request) for request in requests])
        on_device = self._to_device(states)
        on_device[:, CONTEXT.value - 1] = first_tokens
        self.states[slots] = on_device
        new_prompts = {}
        groups = states[:, AUTHOR.value] & GROUP_MASK
        for request, group in zip(requests, groups.tolist(), strict=True):
            if group not in self._learnt_groups:
                new_prompts[group] = request.origin_input_ids[-LEARNT_OF_A_PROMPT:]
        if new_prompts:
            self._learn(new_prompts)

    def _learn(self, prompts: dict[int, Sequence[int]]) -> None:
        """Count each prompt's tokens for its own group, since a response often quotes them."""
        gap = np.full(CONTEXT.value, NO_TOKEN)
        text = np.concatenate([part for prompt in prompts.values() for part in (gap, prompt)])
        groups = np.repeat(list(prompts), [len(gap) + len(prompt) for prompt in prompts.values()])
        positions = np.where(text == NO_TOKEN, -1, np.arange(len(text)))
        self.table.learn(
            self._to_device(text),
            positions=self._to_device(positions),
            authors=self._to_device(groups),
            is_prompt=True,
        )
        self._learnt_groups |= dict.fromkeys(prompts)
        while len(self._learnt_groups) > REMEMBERED_PROMPTS:
            del self._learnt_groups[next(iter(self._learnt_groups))]

    def _to_device(self, array: NDArray[np.int64]) -> Tensor:
        """Copy an array without waiting for the pass that runs."""
        return torch.from_numpy(array).pin_memory().to(self.states.device, non_blocking=True)
