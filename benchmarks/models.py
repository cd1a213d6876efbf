"""Two models to train under `torch.compile`."""

import torch
import torch.nn.functional as F
from torch import nn


class Transformer(nn.Module):
    """An embedding, one causal pre-norm block, and a head."""

    def __init__(self, vocabulary: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-6)])
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        place = torch.arange(tokens.shape[1], device=tokens.device)
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(place[:, None] < place, -torch.inf)
        x = x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = x + self.feed(self.norms[1](x))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def normed_convolution(given: int, made: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made))


class Residual(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        stride = made // given
        self.first, self.second = normed_convolution(given, made, 3, stride), normed_convolution(made, made, 3, 1)
        self.skip = nn.Identity() if stride == 1 else normed_convolution(given, made, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class ResNet(nn.Module):
    """The default widths make ResNet-18."""

    def __init__(self, classes: int, widths: tuple[int, ...] = (64, 64, 128, 128, 256, 256, 512, 512)) -> None:
        super().__init__()
        stem = [normed_convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        self.body = nn.Sequential(*stem, *map(Residual, (widths[0], *widths), widths))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)
