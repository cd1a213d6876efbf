"""Each operator of liger-kernel, with inputs and with what it computes in plain PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from liger_kernel import ops
from liger_kernel.transformers import functional as liger


class Sizes(NamedTuple):
    batch: int
    length: int
    width: int
    vocabulary: int
    heads: int
    head_width: int


SMALL = Sizes(batch=2, length=19, width=200, vocabulary=333, heads=3, head_width=32)
LARGE = Sizes(batch=4, length=1024, width=4096, vocabulary=32000, heads=16, head_width=128)


class Case(NamedTuple):
    """Both functions take `inputs`, and give a tensor or several. Gradients are taken of the first `learned`."""

    operator: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    learned: int
    #: Whether it has a `tl.dot`, which rounds fp32 to tf32.
    has_dot: bool = False


CASES: dict[str, Callable[[Sizes], Case]] = {}
EPS = 1e-6
randn = torch.randn


def case(make):
    CASES[make.__name__] = make
    return make


def prepared(inputs, learned, device, dtype):
    """Fresh copies, since many operators work in place."""
    copies = [it.to(device, dtype if it.is_floating_point() else None, copy=True) for it in inputs]
    return [it.requires_grad_(at < learned) for at, it in enumerate(copies)]


def results(function, inputs):
    """The outputs, and then the gradients of a fixed mixture of them."""
    outputs = function(*(it.clone() for it in inputs))
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    kept, learned = [it.detach().clone() for it in outputs], [it for it in inputs if it.requires_grad]
    # Eighths, which every type holds exactly.
    mixture = [((torch.arange(it.numel(), device=it.device) * 7 % 19 - 5) / 8).view(it.shape).to(it) for it in outputs]
    return kept + list(torch.autograd.grad(outputs, learned, mixture) if learned else ())


def normed(x):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def rows(s, width=None):
    return randn(s.batch, s.length, width or s.width)


def logits(s):
    return randn(s.batch * s.length, s.vocabulary)


def labels(s):
    chosen = torch.randint(s.vocabulary, (s.batch * s.length,))
    chosen[::5] = -100
    return chosen


def projection(s):
    return randn(s.batch * s.length, s.width), randn(s.vocabulary, s.width) * s.width**-0.5


@case
def rms_norm(s):
    return Case(lambda x, w: liger.liger_rms_norm(x, w, EPS), lambda x, w: normed(x) * w, (rows(s), randn(s.width)), 2)


@case
def fused_add_rms_norm(s):
    return Case(
        lambda x, r, w: liger.liger_fused_add_rms_norm(x, r, w, EPS),
        lambda x, r, w: (normed(x + r) * w, x + r),
        (rows(s), rows(s), randn(s.width)),
        3,
    )


@case
def modulated_rms_norm(s):
    inputs = rows(s), randn(s.width), randn(s.batch, s.width), randn(s.batch, s.width)
    return Case(
        liger.liger_modulated_rms_norm, lambda x, w, a, b: normed(x) * w * (1 + a[:, None]) + b[:, None], inputs, 4
    )


@case
def layer_norm(s):
    return Case(
        lambda x, w, b: liger.liger_layer_norm(x, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
        (rows(s), randn(s.width), randn(s.width)),
        3,
    )


@case
def group_norm(s):
    channels = 4 * s.heads
    return Case(
        lambda x, w, b: liger.liger_group_norm(x, w, b, channels, s.heads, EPS),
        lambda x, w, b: F.group_norm(x, s.heads, w, b, EPS),
        (randn(8 * s.batch, channels, s.width), randn(channels), randn(channels)),
        3,
    )


@case
def poly_norm(s):
    def reference(x, w, b):
        return w[0] * normed(x**3) + w[1] * normed(x**2) + w[2] * normed(x) + b

    return Case(liger.liger_poly_norm, reference, (rows(s), randn(3), randn(())), 3)


@case
def dyt(s):
    """Its backward pass needs a GPU."""
    inputs = rows(s), torch.rand(1), randn(s.width), randn(s.width)
    return Case(liger.liger_dyt, lambda x, a, g, b: g * (a * x).tanh() + b, inputs, 0)


@case
def swiglu(s):
    return Case(liger.liger_swiglu, lambda a, b: F.silu(a) * b, (rows(s), rows(s)), 2)


@case
def geglu(s):
    return Case(liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, (rows(s), rows(s)), 2)


@case
def relu_squared(s):
    return Case(liger.liger_relu_squared, lambda x: x.relu().square(), (rows(s),), 1)


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]


def rotation_inputs(s, *leading):
    angles = randn(*leading, s.length, s.head_width // 2).tile(2)
    heads = (randn(s.batch, s.length, count, s.head_width).transpose(1, 2) for count in (2 * s.heads, s.heads))
    return *heads, angles.cos(), angles.sin()


@case
def rope(s):
    def reference(q, k, cos, sin):
        return rotated(q, cos, sin), rotated(k, cos, sin)

    return Case(liger.liger_rope, reference, rotation_inputs(s, 1), 2)


@case
def qwen2vl_mrope(s):
    sections = [s.head_width // 8, 3 * s.head_width // 16, 3 * s.head_width // 16]

    def reference(q, k, *tables):
        cos, sin = (torch.cat([it[at % 3] for at, it in enumerate(t.split(2 * sections, -1))], -1) for t in tables)
        return rotated(q, cos, sin), rotated(k, cos, sin)

    return Case(lambda *it: liger.liger_qwen2vl_mrope(*it, sections), reference, rotation_inputs(s, 3, s.batch), 2)


@case
def llama4_rope(s):
    def reference(q, k, turns):
        pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns[:, None] for x in (q, k))
        return [torch.view_as_real(it).flatten(-2) for it in pairs]

    heads = (randn(s.batch, s.length, count, s.head_width) for count in (2 * s.heads, s.heads))
    turns = (1j * randn(s.length, s.head_width // 2)).exp()
    return Case(ops.LigerLlama4RopeFunction.apply, reference, (*heads, turns), 2)


@case
def softmax(s):
    return Case(liger.liger_softmax, lambda x: x.softmax(-1), (rows(s),), 1)


@case
def sparsemax(s):
    def reference(x):
        counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
        return (x - ((x.sort(descending=True).values.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)).relu()

    return Case(liger.liger_sparsemax, reference, (rows(s),), 1)


@case
def cross_entropy(s):
    return Case(
        lambda x, y: liger.liger_cross_entropy(x, y, label_smoothing=0.1, softcap=20.0),
        lambda x, y: F.cross_entropy(20 * (x / 20).tanh(), y, label_smoothing=0.1),
        (logits(s), labels(s)),
        1,
    )


def divergence(student, teacher):
    """Jensen and Shannon's, of two sets of log-probabilities."""
    middle = ((student.exp() + teacher.exp()) / 2).log()
    return sum(F.kl_div(middle, it, log_target=True, reduction="batchmean") for it in (student, teacher)) / 2


@case
def jsd(s):
    return Case(liger.liger_jsd, divergence, (logits(s).log_softmax(1), logits(s).log_softmax(1)), 1)


@case
def kl_div(s):
    return Case(
        lambda x, y: liger.liger_kl_div(x, y, reduction="batchmean"),
        lambda x, y: F.kl_div(x, y, reduction="batchmean"),
        (logits(s).log_softmax(1), logits(s).softmax(1)),
        1,
    )


@case
def tvd(s):
    return Case(
        lambda p, q: liger.liger_tvd(p, q, reduction="batchmean"),
        lambda p, q: (p - q).abs().sum(1).mean() / 2,
        (logits(s).softmax(1), logits(s).softmax(1)),
        1,
    )


@case
def grpo_loss(s):
    def operator(x, old, reference, tokens, advantages):
        settings = (0.9, 0.04, 0.2, 0.4, True, "grpo", None, False)
        return ops.GrpoLossFunction.apply(x, old, reference, tokens, advantages, None, *settings)[0]

    def plain(x, old, reference, tokens, advantages):
        new = (x[:, :-1] / 0.9).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        ratio, gap = (new - old).exp(), reference - new
        gain = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.4) * advantages[:, None])
        return 0.04 * (gap.exp() - gap - 1) - gain

    x, tokens = randn(s.batch, s.length + 1, s.vocabulary), torch.randint(s.vocabulary, (s.batch, s.length))
    likely = x[:, :-1].log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    others = (likely + randn(likely.shape) / 4 for _ in range(2))
    return Case(operator, plain, (x, *others, tokens, torch.linspace(-1, 1, s.batch)), 1)


@case
def fused_linear_cross_entropy(s):
    return Case(
        lambda x, w, b, y: liger.liger_fused_linear_cross_entropy(x, w, y, b),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b), y),
        (*projection(s), randn(s.vocabulary), labels(s)),
        3,
    )


@case
def fused_linear_jsd(s):
    def reference(x, w, y, v):
        return divergence((x @ w.T).log_softmax(1), (y @ v.T).log_softmax(1))

    return Case(liger.liger_fused_linear_jsd, reference, (*projection(s), *projection(s)), 2)


@case
def fused_linear_kl_div(s):
    def reference(x, w, y):
        return F.kl_div((x @ w.T).log_softmax(1), y, reduction="batchmean")

    return Case(liger.liger_fused_linear_kl_div, reference, (*projection(s), logits(s).softmax(1)), 2)


@case
def attn_res(s):
    def reference(blocks, query, gain):
        return ((normed(blocks) * gain @ query).softmax(0)[..., None] * blocks).sum(0)

    inputs = randn(4, s.batch, s.length, s.width), randn(s.width) * s.width**-0.5, randn(s.width)
    return Case(liger.liger_attn_res, reference, inputs, 3)


@case
def mhc(s):
    streams, width, rounds = 4, s.width // 4, 5

    def operator(x, phi, bias, *alphas):
        return liger.liger_mhc_forward(x, torch.tanh, phi, bias, *alphas, allow_fp32=True, tmax=rounds)

    def reference(x, phi, bias, *alphas):
        parts = [streams, streams, streams**2]
        mixes = zip((normed(x.flatten(-2)) @ phi).split(parts, -1), alphas, bias.split(parts), strict=True)
        before, after, across = (mix * alpha + shift for mix, alpha, shift in mixes)
        across = across.unflatten(-1, (streams, streams)).softmax(-1) + EPS
        for axis in [-2, *[-1, -2] * (rounds - 1)]:
            across = across / (across.sum(axis, keepdim=True) + EPS)
        inner = (before.sigmoid()[..., None] * x).sum(-2, keepdim=True).tanh()
        return across @ x + 2 * after.sigmoid()[..., None] * inner

    count = streams * (streams + 2)
    inputs = randn(s.batch, s.length, streams, width), randn(streams * width, count) * s.width**-0.5, randn(count)
    return Case(operator, reference, (*inputs, *torch.rand(3)), 6, has_dot=True)


@case
def fused_moe(s):
    tokens, experts, inner = s.batch * s.length, 8, 2 * s.head_width

    def reference(x, up, down, weights, chosen):
        gate, value = torch.einsum("th,eih->tei", x, up).chunk(2, -1)
        shares = weights.new_zeros(tokens, experts).scatter(1, chosen.long(), weights)
        return torch.einsum("tei,ehi->th", F.silu(gate) * value * shares[..., None], down)

    weights, chosen = randn(tokens, experts).softmax(1).topk(2)
    matrices = randn(experts, 2 * inner, s.width) * s.width**-0.5, randn(experts, s.width, inner) * inner**-0.5
    return Case(
        lambda x, up, down, weights, chosen: ops.LigerFusedMoEFunction.apply(x, up, down, chosen, weights),
        reference,
        (randn(tokens, s.width), *matrices, weights, chosen.int()),
        4,
        has_dot=True,
    )


def distances(length, device):
    place = torch.arange(length, device=device)
    return place[:, None] - place


@case
def multi_token_attention(s):
    def reference(scores, weight, bias):
        future = distances(s.length, scores.device) < 0
        shares = scores.masked_fill(future, -torch.inf).softmax(-1)
        return F.conv2d(F.pad(shares, (1, 1, 2, 0)), weight, bias) * ~future

    inputs = randn(s.batch, 4, s.length, s.length), randn(4, 4, 3, 3), randn(4)
    return Case(lambda *it: liger.liger_multi_token_attention(*it, padding=1), reference, inputs, 3)


@case
def neighborhood_attention(s):
    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, distances(s.length, q.device).abs() <= 3)

    inputs = tuple(randn(s.batch, s.heads, s.length, s.head_width) for _ in range(3))
    return Case(liger.liger_fused_neighborhood_attention, reference, inputs, 3, has_dot=True)
