"""GPT-2 as a PyTorch user who wants speed would train it: the baseline of benchmark_gpu.py."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from jaxformer.config import ModelConfig, OptimizerConfig


class Block(nn.Module):
    """Pre-norm attention, with one product for queries, keys and values, then the feed-forward."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (p.unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.ffn_norm(x)), approximate="tanh"))


class GPT2(nn.Module):
    """Inputs and targets [batch, length] to the mean loss, so that the loss is compiled too."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.positions = nn.Embedding(config.max_len, config.width)
        blocks = (Block(config.width, config.heads) for _ in range(config.layers))
        self.blocks, self.norm = nn.Sequential(*blocks), nn.LayerNorm(config.width)
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * config.layers if residual else 1))

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.tokens(inputs) + self.positions.weight[: inputs.shape[1]])
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_step(
    model: GPT2, config: OptimizerConfig, tokens: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """One update on `tokens` [batch, length + 1]: compiled, in bfloat16, with fused AdamW."""
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim == 2], "weight_decay": config.weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    betas = (config.beta1, config.beta2)
    optimizer = torch.optim.AdamW(groups, config.learning_rate, betas, config.eps, fused=True)
    torch.set_float32_matmul_precision("high")
    # On a CPU, where nothing is being measured, the graph is captured but no C++ is built.
    backend = "inductor" if tokens.is_cuda else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def step() -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = compiled(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, config.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
