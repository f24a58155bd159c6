"""A decoder as people write one, with the places where they make mistakes."""

import copy

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS = 32, 2
TOKENS = torch.tensor([[5, 9, 2, 7, 3, 8], [4, 1, 6, 6, 2, 9]])


class Norm(nn.Module):
    epsilon = 1e-6

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)).to(x.dtype)


class Rotary(nn.Module):
    base = 10_000.0

    def forward(self, positions):
        angles = positions[:, None] * self.base ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        return torch.cat([angles.cos(), angles.sin()], -1)


class Attention(nn.Module):
    is_fused, ahead, scale = True, 0, 1 / 4

    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, table, cache, real):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        cos, sin = table.to(x.dtype).chunk(2, -1)
        q, k = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        if self in cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
        cache[self] = k, v
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2] + self.ahead)
        seen = seen if real is None else seen & real
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, seen, scale=self.scale)
        else:
            mixed = (q @ k.mT / 4).masked_fill(~seen, torch.finfo(q.dtype).min).softmax(-1) @ v
        return self.mix(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = Norm(), Attention()
        self.up, self.activation, self.down = nn.Linear(WIDTH, 96), nn.SiLU(), nn.Linear(96, WIDTH)

    def forward(self, x, *others):
        x = x + self.attention(self.norm(x), *others)
        return x + self.down(self.activation(self.up(x)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rotary = nn.Embedding(10, WIDTH), Rotary()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, 24)

    def forward(self, tokens, cache=None, start=0, real=None):
        x, table = self.embedding(tokens), self.rotary(torch.arange(tokens.shape[1]) + start)
        for block in self.blocks:
            x = block(x, table, {} if cache is None else cache, real)
        return self.head(x)


def decoder(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return Decoder().to(dtype)


def changed(model, module, **attributes):
    model = copy.deepcopy(model)
    for name, value in attributes.items():
        setattr(model.get_submodule(module), name, value)
    return model


def unfused(model):
    return changed(model, "blocks.0.attention", is_fused=False)


def decoded(model):
    cache = {}
    model(TOKENS[:, :-1], cache)
    return model(TOKENS[:, -1:], cache, start=TOKENS.shape[1] - 1)


def padded(model, with_mask=True):
    return model(functional.pad(TOKENS, (3, 0)), real=torch.arange(9) >= 3 if with_mask else None)
