"""A mixture-of-experts layer in FP8, on both grouped GEMMs.

    python examples/moe.py
    torchrun --standalone --nproc-per-node 2 examples/moe.py

Under torchrun each rank holds a share of the experts, and tokens travel to them: by NCCL on GPUs, by gloo on CPUs.
"""

import os

import torch
import torch.distributed as dist

from smalti import deep_gemm

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 256, 384, 8, 2, 50


def exchange(x, sent=None, received=None):
    """Gives each rank its part of x's rows: `sent[rank]` of them, or an equal share."""
    if not dist.is_initialized():
        return x
    result = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent)
    return result


def places(groups, count):
    """How many earlier entries have each entry's group, and the size of each group."""
    members = groups[:, None] == torch.arange(count, device=groups.device)
    return members.cumsum(0).gather(1, groups[:, None])[:, 0] - 1, members.sum(0)


class Experts:
    """One rank's share. Both methods take a row and an expert for each choice, and give that expert's output."""

    def __init__(self, up, down, ranks):
        self.up, self.down = deep_gemm.per_block_cast_to_fp8(up), deep_gemm.per_block_cast_to_fp8(down)
        self.count, self.ranks = len(up), ranks

    def prefill(self, x, experts):
        """The contiguous form sends and pads little, but the host has to learn the counts."""
        order, sent = experts.argsort(), (experts // self.count).bincount(minlength=self.ranks)
        sent, received = sent.tolist(), exchange(sent).tolist()
        x, experts = exchange(x[order], sent, received), exchange(experts[order], sent, received) % self.count

        place, counts = places(experts, self.count)
        padded = deep_gemm.align(counts, deep_gemm.get_mk_alignment_for_contiguous_layout())
        rows, m = (padded.cumsum(0) - padded)[experts] + place, int(padded.sum())
        stacked, owners = x.new_zeros(m, HIDDEN), x.new_full((m,), -1, dtype=torch.int32)
        stacked[rows], owners[rows] = x, experts.int()

        inner, y = x.new_zeros(m, 2 * INNER), torch.empty_like(stacked)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(deep_gemm.per_token_cast_to_fp8(stacked), self.up, inner, owners)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(deep_gemm.swiglu_cast_to_fp8(inner), self.down, y, owners)
        return exchange(y[rows], received, sent)[order.argsort()]

    def decode(self, x, experts):
        """In the masked form every shape is fixed, and the counts stay on the device."""
        place, counts = places(experts, EXPERTS)
        outbox = x.new_zeros(EXPERTS, TOKENS, HIDDEN)
        outbox[experts, place] = x
        inbox, counts = exchange(outbox), exchange(counts).view(self.ranks, self.count)

        # Each rank's rows for an expert follow the last rank's. Empty slots all go to one spare row.
        slot, capacity = torch.arange(TOKENS, device=x.device), self.ranks * TOKENS
        rows = torch.where(slot < counts[..., None], (counts.cumsum(0) - counts)[..., None] + slot, capacity)
        group = torch.arange(self.count, device=x.device)[:, None]
        stacked = x.new_empty(self.count, capacity + 1, HIDDEN)
        stacked[group, rows] = inbox.view(*rows.shape, HIDDEN)

        masked_m, expected_m = counts.sum(0).int(), capacity * TOP_K // EXPERTS
        inner, y = x.new_empty(self.count, capacity + 1, 2 * INNER), torch.empty_like(stacked)
        a = deep_gemm.per_token_cast_to_fp8(stacked, masked_m=masked_m)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, self.up, inner, masked_m, expected_m)
        a = deep_gemm.swiglu_cast_to_fp8(inner, masked_m=masked_m)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, self.down, y, masked_m, expected_m)
        return exchange(y[group, rows].view_as(outbox))[experts, place]


def main():
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if EXPERTS % ranks:
        raise SystemExit(f"{ranks} ranks cannot share {EXPERTS} experts equally")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if ranks > 1:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")

    def random(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)

    # Every rank makes all the weights, only so that it can check its result.
    torch.manual_seed(0)
    router, up, down = random(EXPERTS, HIDDEN), random(EXPERTS, 2 * INNER, HIDDEN), random(EXPERTS, HIDDEN, INNER)
    layer = Experts(up.chunk(ranks)[rank], down.chunk(ranks)[rank], ranks)
    torch.manual_seed(1 + rank)
    x = random(TOKENS, HIDDEN) * HIDDEN**0.5
    weights, experts = (x @ router.T).float().softmax(1).topk(TOP_K)

    def mix(outputs):
        return (outputs.view(TOKENS, TOP_K, HIDDEN) * weights[..., None]).sum(1)

    gate, value = torch.einsum("th,tkih->tki", x.float(), up[experts].float()).chunk(2, -1)
    exact = mix(torch.einsum("tki,tkhi->tkh", torch.nn.functional.silu(gate) * value, down[experts].float()))
    choices = x.repeat_interleave(TOP_K, 0), experts.flatten()
    prefill, decode = mix(layer.prefill(*choices)), mix(layer.decode(*choices))
    error = float((prefill - exact).norm() / exact.norm())
    assert torch.equal(prefill, decode) and error < 0.1
    print(f"rank {rank} of {ranks} on {device}: both forms agree, and FP8 is {error:.1%} from float32")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
