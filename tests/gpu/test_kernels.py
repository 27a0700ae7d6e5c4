"""Our kernels on a GPU, against plain torch in fp32."""

import itertools
import random

import numpy as np
import pytest
import torch

from slimerl.batching.context_ranks import deal_for_runs
from slimerl.batching.tree import build_tree
from tests.engine import forests
from tests.trainer import backward, recurrence
from tests.trainer.backward import distance

pytestmark = pytest.mark.gpu

BF16_ERROR = 0.03  # of an output of up to 4


@pytest.mark.parametrize("shape", forests.head_shapes(), ids=str)
def test_decode_with_the_heads_of_every_model(shape):
    requests = forests.forest(random.Random(sum(shape)), 40, 700)
    assert forests.step(requests, shape, "cuda", 1, sinks=shape[1] == 64)[0] < BF16_ERROR


def test_one_graph_serves_requests_that_join_leave_and_are_retracted():
    from slimerl_sglang.decode.attention import attend, plan

    rng, size, fresh = random.Random(0), 48, itertools.count(1)
    query, keys, values, output = forests.tensors(size, 200_000, (4, 128, 128), 2, "cuda")
    indptr, slots = torch.arange(size + 1).int().cuda(), torch.zeros(400_000, dtype=torch.long).cuda()

    def step():
        attend(query, keys, values, output, slots, plan(query, values, indptr, slots), 128**-0.5)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    running, retracted = [], []
    for _ in range(60):
        rng.shuffle(running)
        retracted += [running.pop() for _ in range(min(rng.randrange(3), len(running)))]
        running = [each for each in running if rng.random() > 0.05]
        for _ in range(min(rng.randint(1, 6), size - len(running))):
            earlier = retracted.pop() if retracted else rng.choice([[], *running])
            cached = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
            running.append(cached + list(itertools.islice(fresh, rng.randint(0, 400))))
        running = [[*each, next(fresh)] for each in running]
        padded = running + [[0]] * (size - len(running))
        for buffer, table in zip((indptr, slots), forests.tables(padded, "cuda"), strict=True):
            buffer[: len(table)] = table
        graph.replay()
        assert forests.error(padded, query, keys, values, output) < BF16_ERROR


def test_tokens_are_drawn_by_their_probabilities():
    for logits in (forests.sparse_logits(151936), torch.linspace(0, 1, 300)):
        forests.assert_drawn_from(logits, 0.7, *forests.draws(logits, 0.7, 50_000, "cuda"))


def errors_of_attention(attend, tree, queries, heads, dim, window=None):
    """Return how far the output and the gradients for these queries are from plain attention's in fp32."""
    ends = torch.from_numpy(tree.ends).cuda()
    nodes = torch.arange(len(ends)).cuda()
    queries = torch.from_numpy(queries).cuda()
    visible = (nodes <= queries[:, None]) & (queries[:, None] < ends)
    if window:
        positions = torch.from_numpy(tree.positions).cuda()
        visible &= positions[queries, None] - positions < window

    def plain(*qkv):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*(x.transpose(0, 1) for x in qkv), visible, enable_gqa=True).transpose(0, 1)

    shapes = [(len(queries), heads, dim)] * 2 + [(len(nodes), 2, dim)] * 2
    grad, *qkv = (torch.randn(shape).cuda().bfloat16() for shape in shapes)
    used = queries < tree.used
    grad[~used] = 0  # no loss reads the padding
    results = []
    for function, dtype in ((attend, torch.bfloat16), (plain, torch.float32)):
        inputs = [x.to(dtype).detach().requires_grad_() for x in qkv]
        output = function(*inputs)
        results.append([output.detach()[used], *torch.autograd.grad(output, inputs, grad.to(dtype))])
    return list(map(distance, *results))


@pytest.mark.parametrize(("share", "heads", "dim"), [(True, 4, 128), (False, 4, 128), (True, 6, 64)])
def test_cudnn_attends_over_a_forest(share, heads, dim):
    from slimerl_megatron.layers.cudnn_attention import Runs

    rows = [np.array(row) for row in forests.forest(random.Random(0), 9, 500)]
    tree = build_tree(rows, share, multiple=128)
    queries = np.arange(len(tree.ends))
    attend = Runs(tree, queries, torch.device("cuda"))
    assert errors_of_attention(attend, tree, queries, heads, dim) == pytest.approx([0] * 4, abs=0.01)


@pytest.mark.parametrize("cudnn", [True, False], ids=["cudnn", "flex"])
def test_a_cp_rank_attends_with_its_own_queries(cudnn):
    from slimerl_megatron.layers.context_split import ContextSplit
    from slimerl_megatron.layers.cudnn_attention import Runs
    from slimerl_megatron.layers.tree_attention import attention_over

    # Long enough that cuDNN's plan has other bounds for the queries than for the keys.
    rows = [np.r_[np.zeros(300, int), np.full(length, length)] for length in (9000, 1500, 700)]
    tree = build_tree(rows, True, multiple=4 * 128)
    dealt = deal_for_runs(tree, ranks=4, block=128)
    device = torch.device("cuda")
    for rank in (0, 3):
        attend = attention_over(tree, ContextSplit(dealt, rank, device), None, cudnn, device)
        assert isinstance(attend, Runs) == cudnn
        assert errors_of_attention(attend, tree, dealt[rank], 4, 128) == pytest.approx([0] * 4, abs=0.01)


@pytest.mark.parametrize(("heads", "dim", "window"), [(4, 256, 200), (16, 512, None)])
def test_flex_attends_with_the_heads_of_gemma(heads, dim, window):
    from slimerl_megatron.layers.context_split import ContextSplit
    from slimerl_megatron.layers.tree_attention import attention_over

    rows = [np.array(row) for row in forests.forest(random.Random(0), 9, 500)]
    tree = build_tree(rows, True, multiple=128)
    queries = np.arange(len(tree.ends))
    device = torch.device("cuda")
    attend = attention_over(tree, ContextSplit(queries[None], 0, device), window, False, device)
    assert errors_of_attention(attend, tree, queries, heads, dim, window) == pytest.approx([0] * 4, abs=0.01)


def test_gelu_and_the_capped_logits_of_gemma():
    assert backward.gelu(2100, 2112, "cuda") == pytest.approx([0] * 5, abs=0.003)
    assert backward.capped_logits(64, 262144, "cuda") == pytest.approx([0] * 2, abs=0.003)


@pytest.mark.parametrize(("kind", "largest"), [("e4m3", 0.04), ("hybrid", 0.065)])
def test_products_in_fp8(kind, largest):
    from slimerl_megatron.layers.fp8 import Fp8Products

    x, weight, grad = (torch.randn(shape).cuda().bfloat16() for shape in ((384, 208), (144, 208), (384, 144)))
    products, total = Fp8Products(weight.requires_grad_(), kind), torch.ones(144, 208).cuda()
    with torch.no_grad():
        assert distance(products.output(x, None), x.float() @ weight.float().T) < 0.04
        assert distance(products.input_gradient(1e-6 * grad), 1e-6 * grad.float() @ weight.float()) < largest
        products.input_gradient(grad)
        products.accumulate(total, x)
        assert distance(total - 1, grad.float().T @ x.float()) < largest


@pytest.mark.parametrize(("rows", "width"), [(3, 896), (2100, 2880)])
def test_the_backward_passes_of_a_norm_and_of_swiglu(rows, width):
    assert backward.norm_and_swiglu(rows, width, "cuda") == pytest.approx([0] * 5, abs=0.003)


@pytest.mark.parametrize(("groups", "per_kv", "dim"), [(8, 2, 128), (1, 16, 128), (2, 5, 64)])
def test_the_backward_pass_of_normed_heads(groups, per_kv, dim):
    assert backward.heads(1100, groups, per_kv, dim, "cuda") == pytest.approx([0] * 2, abs=0.003)


@pytest.mark.parametrize(("hidden", "width"), [(2048, 768), (2880, 2880)])
def test_the_kernels_of_experts(hidden, width):
    *rounded, weight_gradient = backward.experts([3, 0, 2100, 64, 1, 0], hidden, width, "cuda")
    assert rounded == pytest.approx([0] * 4, abs=0.003)
    assert weight_gradient < 1e-5


@pytest.mark.parametrize("length", [None, 128**-0.5])
def test_the_convolution_over_a_forest(length):
    distances = recurrence.convolution(recurrence.forest(scale=9), 16, 128, length, "cuda")
    assert distances == pytest.approx([0] * 3, abs=0.004)


@pytest.mark.parametrize("heads", [16, 32])
@pytest.mark.parametrize(
    "tree", [recurrence.forest(scale=9), recurrence.one_sample(8000)], ids=["forest", "long"]
)
def test_the_delta_rule_and_its_gradients_equal_the_plain_ones(tree, heads):
    assert recurrence.rule(tree, 16, heads, 128, 128, "cuda") == pytest.approx([0] * 6, abs=0.01)


@pytest.mark.parametrize("dim", [64, 80, 128])
def test_the_convolution_with_a_bias(dim):
    distances = recurrence.biased_convolution(recurrence.forest(scale=9), 16, dim, "cuda")
    assert distances == pytest.approx([0] * 4, abs=0.004)


@pytest.mark.parametrize(
    ("tree", "groups", "heads", "dim"),
    [
        (recurrence.forest(scale=9), 8, 128, 64),  # Nemotron-H-8B and Nemotron 3 Super
        (recurrence.forest(scale=9), 8, 128, 80),  # Nemotron-Nano-9B-v2
        (recurrence.one_sample(8000), 8, 64, 64),  # Nemotron 3 Nano
    ],
    ids=["forest", "forest-80", "long"],
)
def test_mambas_scan_and_its_gradients_equal_the_plain_ones(tree, groups, heads, dim):
    assert recurrence.scan(tree, groups, heads, 128, dim, "cuda") == pytest.approx([0] * 7, abs=0.01)
