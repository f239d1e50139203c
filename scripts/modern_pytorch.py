"""`lm-modern` with Muon in PyTorch: the baseline of `benchmark_step.py --modern`."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    """RMSNorm, RoPE, a key and value for every two heads, and SwiGLU."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, hidden = heads, 8 * width // 3
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        sizes = [(width, size) for size in (width, width // 2, width // 2, width, hidden, hidden)]
        layers = [nn.Linear(*size, bias=False) for size in (*sizes, (hidden, width))]
        self.query, self.key, self.value, self.out, self.up, self.gate, self.down = layers

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        h, size = self.norms[0](x), x.shape[-1] // self.heads
        q, k, v = (
            layer(h).unflatten(-1, (-1, size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        q, k = (y * cos + y.roll(size // 2, -1) * sin for y in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(self.up(h) * functional.silu(self.gate(h)))


class Model(nn.Module):
    """Rows [batch, length + 1] to the mean loss."""

    def __init__(self, vocab: int, length: int, width: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocab, width), nn.RMSNorm(width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(4))
        self.head, half = nn.Linear(width, vocab, bias=False), width // heads // 2
        angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(half) / half)
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles, angles], 1).sin()

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        x = self.tokens(rows[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class MuonAndAdam:
    """Muon for the blocks' matrices, and fused AdamW for the rest.

    `torch.optim.Muon` orthogonalises in bfloat16, which most CPUs multiply slowly, so this one
    works in float32 as jaxformer's does.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.momenta = {w: torch.zeros_like(w) for w in model.blocks.parameters() if w.ndim == 2}
        others = [weight for weight in model.parameters() if weight not in self.momenta]
        self.adam = torch.optim.AdamW(others, 1e-3, (0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self) -> None:
        self.adam.step()
        for weight, momentum in self.momenta.items():
            x, tall = (
                weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95),
                len(weight) > len(weight.T),
            )
            x = (x.T if tall else x) / (x.norm() + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(
                    x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
                )
            weight.mul_(1 - 1e-5).add_(x.T if tall else x, alpha=-2e-4 * max(weight.shape) ** 0.5)

    def zero_grad(self) -> None:
        self.model.zero_grad()
