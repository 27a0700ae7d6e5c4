"""Rounds of speculation on either device, with a model that is a formula of the cached tokens."""

import itertools
import random
from types import SimpleNamespace

import torch

VOCAB = 23
STOP = 5
LONGEST = 64
IDS = itertools.count()


def next_token(text):
    """Mostly it follows from the last token, so that some drafts are right and some are wrong."""
    surprise = len(text) if sum(text) % 5 == 0 else 0
    return (3 * text[-1] + surprise) % VOCAB


def request(prompt, cap, ignore_eos=False):
    sampling = SimpleNamespace(max_new_tokens=cap, ignore_eos=ignore_eos, stop_token_ids=None)
    return SimpleNamespace(
        rid=str(next(IDS)),
        origin_input_ids=prompt,
        output_ids=[],
        sampling_params=sampling,
        eos_token_ids={STOP},
        tokenizer=None,
    )


def plainly(each):
    text = list(each.origin_input_ids)
    for _ in range(each.sampling_params.max_new_tokens):
        text.append(next_token(text))
        if text[-1] == STOP and not each.sampling_params.ignore_eos:
            break
    return text


class Engine:
    """Its cache holds tokens in place of keys, at shuffled slots."""

    def __init__(self, requests, device):
        from slimerl_sglang.speculation.drafter import Drafter

        count = len(requests)
        self.device = device
        self.table = (torch.randperm((count + 1) * LONGEST) + 1).view(-1, LONGEST).int()
        self.cache = torch.zeros(self.table.numel() + 1, dtype=torch.long)
        self.slots = torch.randperm(count) + 1
        self.texts = [[*each.origin_input_ids, next_token(each.origin_input_ids)] for each in requests]
        for slot, text in zip(self.slots, self.texts, strict=True):
            self.cache[self.table[slot, : len(text) - 1]] = torch.tensor(text[:-1])
        self.drafter = Drafter(count + 1, VOCAB, torch.device(device))
        firsts = torch.tensor([text[-1] for text in self.texts], device=device)
        with_pinning = torch.Tensor.pin_memory
        if device == "cpu":
            torch.Tensor.pin_memory = lambda tensor: tensor  # as in an engine on a CPU
        self.drafter.admit(requests, self.slots.to(device), firsts)
        torch.Tensor.pin_memory = with_pinning

    def new_round(self, rows):
        from slimerl_sglang.speculation.rounds import Round

        lengths = torch.tensor([len(text) - 1 for text in self.texts])
        tensors = [each.to(self.device) for each in (self.slots, lengths, self.table)]
        return Round(self.drafter, *tensors, rows=rows)

    def run_pass(self, this_round):
        """A draw's log-prob stands for its position."""
        self.cache[this_round.cache_slots.cpu()] = this_round.fed.cpu()
        drawn = []
        for slot, length in zip(this_round.row_slots.tolist(), this_round.row_lengths.tolist(), strict=True):
            drawn.append(next_token(self.cache[self.table[slot, :length]].tolist()) if slot else STOP)
        this_round.accept(torch.tensor(drawn, device=self.device), this_round.row_lengths.float())


def against_plain_decoding(count, rows, device):
    """Returns the tokens for each pass."""
    rng = random.Random(0)
    torch.manual_seed(0)
    prompts = [rng.choices(range(VOCAB), k=rng.randint(2, 12)) for _ in range(3)]
    requests = [request(rng.choice(prompts), rng.randint(1, 30), ignore_eos=i % 3 < 2) for i in range(count)]
    engine = Engine(requests, device)
    tokens = passes = 0
    while True:
        this_round = engine.new_round(rows)
        for _ in range(4):
            this_round.deal(width=8)
            engine.run_pass(this_round)
        for index, (text, gained) in enumerate(zip(engine.texts, this_round.gained.tolist(), strict=True)):
            assert this_round.log_probs[index, :gained].tolist() == [*range(len(text), len(text) + gained)]
            text += this_round.tokens[index, :gained].tolist()
        assert this_round.lengths.tolist() == [len(text) - 1 for text in engine.texts]
        tokens += int(this_round.gained.sum())
        passes += int(this_round.passes.sum())
        if engine.texts == [plainly(each) for each in requests]:
            return tokens / passes
        assert this_round.gained.any()


def rows_of_each(spare, device):
    """The first prompt repeats one token, the second has shown its last token once, and the third never."""
    prompts = [[0] * 12, [1, 2, 11, 4, 1, 2], [7, 8]]
    engine = Engine([request(prompt, 30, ignore_eos=True) for prompt in prompts], device)
    engine.drafter.states[engine.slots.to(device), 7] = torch.tensor([0, 11, 9], device=device)
    this_round = engine.new_round(3 + spare)
    this_round.deal(width=4)
    return [int((this_round.row_slots == slot).sum()) for slot in engine.slots.tolist()]


def tables_are_equal_in_any_order(device):
    """As on two TP ranks, whose programs run in another order. Both wrap their stamps on the way."""
    from slimerl_sglang.speculation.chances import take_step
    from slimerl_sglang.speculation.table import STAMPS, Table

    generator = torch.Generator().manual_seed(0)
    tables = [Table(torch.device(device), vocab=3) for _ in range(2)]
    for table in tables:
        table.stamp = STAMPS - 2
    for _ in range(3):
        text = torch.randint(5, (136,), generator=generator).to(device)
        for table in tables:
            positions = (torch.randperm(128, generator=generator) + 8).to(device)
            table.learn(text, positions, authors=torch.zeros_like(positions), is_prompt=False)
            take_step(table.regression)
    first, second = (table.words for table in tables)
    leaders = first[first > 0] >> 8 & 2**19 - 1
    assert torch.equal(tables[0].regression.weights, tables[1].regression.weights)
    assert tables[0].regression.weights[:, :, 0].any()
    return torch.equal(first, second) and set(leaders.tolist()) == {0, 1, 2} and int(first.max()) >> 43 == 2


def chances_and_hits(repeats, device):
    """Each token follows its predecessor by a rule with the chance `repeats`, and is otherwise random.

    Returns the mean chance of the first drafts in the last rounds, and the share of them that came true.
    """
    from slimerl_sglang.speculation.drafter import Drafter
    from slimerl_sglang.speculation.rounds import Round

    generator = torch.Generator().manual_seed(0)
    count, vocab = 64, 50
    drafter = Drafter(count, vocab, torch.device(device))
    last = torch.randint(vocab, (count,), generator=generator)
    drafter.states[:, 7] = last.to(device)
    drafter.states[:, 8] = torch.arange(count, device=device) << 31 | torch.arange(count, device=device) // 8
    drafter.states[:, 9] = LONGEST
    drafter.states[:, 10:] = -1
    slots = torch.arange(count, device=device)
    cache_table = torch.zeros(count, LONGEST, dtype=torch.int32, device=device)
    chances, hits = [], []
    for _ in range(100):
        this_round = Round(drafter, slots, torch.ones_like(slots), cache_table, rows=count)
        this_round.deal(width=2)
        obeys = torch.rand(count, generator=generator) < repeats
        last = torch.where(obeys, (last + 1) % vocab, torch.randint(vocab, (count,), generator=generator))
        chances.append(this_round.levels[:, 1].cpu() / 255)
        hits.append(this_round._text[:, 8].cpu() == last)
        this_round.accept(last.to(device), log_probs=None)
    return float(torch.cat(chances[-15:]).mean()), float(torch.cat(hits[-15:]).float().mean())
