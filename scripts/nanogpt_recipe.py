"""A small character model in PyTorch, with fused attention and fused AdamW: the CPU baseline.

As a script it follows nanoGPT's CPU recipe on a text file, evaluates once on its last tenth,
saves once, and prints the loss.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    """Pre-norm causal attention, then a GELU feed-forward layer."""

    def __init__(self, width: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=bias) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.up, self.down = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    """Rows [batch, length + 1] to the mean loss. Without biases, the head is also tied."""

    def __init__(self, vocab: int, length: int, width: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, bias) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(width, bias=bias), nn.Linear(width, vocab, bias)
        if not bias:
            self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                writes = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(8 if writes else 1))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        x = self.tokens(rows[:, :-1]) + self.positions.weight[: rows.shape[1] - 1]
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def make_optimizer(model: Model) -> torch.optim.AdamW:
    """AdamW that decays only the matrices."""
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True)


def train_step(model: Model, optimizer: torch.optim.AdamW, rows: torch.Tensor) -> None:
    """One clipped update."""
    model(rows).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main(text_file: str, out_file: str, seed: str) -> None:
    """2,000 steps of 12 rows of 64 characters."""
    torch.manual_seed(int(seed))
    alphabet, ids = np.unique(np.fromfile(Path(text_file), np.uint8), return_inverse=True)
    train, valid = torch.from_numpy(ids).tensor_split([int(0.9 * len(ids))])
    model = Model(len(alphabet), length=64, width=128, heads=4, bias=False)
    optimizer, windows = make_optimizer(model), train.unfold(0, 65, 1)
    for step in range(2000):
        cosine = (1 + math.cos(math.pi * (step - 100) / 1900)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else 1e-4 + 9e-4 * cosine
        train_step(model, optimizer, windows[torch.randint(len(windows), (12,))])
    with torch.no_grad():
        rows = valid.unfold(0, 65, 64)
        loss = sum(model(part).item() * len(part) for part in rows.split(32)) / len(rows)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out_file)
    print(loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
