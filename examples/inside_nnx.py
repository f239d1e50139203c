"""A jaxformer encoder inside a Flax NNX model, trained with NNX's own optimizer.

python examples/inside_nnx.py
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxformer as jf


class Tagger(nnx.Module):
    """Gives every token one of two tags."""

    def __init__(self, config, rngs):
        self.encoder = jf.Encoder(config)  # It holds no arrays, so NNX treats it as static.
        variables = jax.jit(self.encoder.init)(rngs.params(), jnp.zeros((1, 1), int))
        self.weights = nnx.data(jax.tree.map(nnx.Param, variables["params"]))
        self.head = nnx.Linear(config.width, 2, rngs=rngs)

    def __call__(self, tokens):
        is_param = lambda leaf: isinstance(leaf, nnx.Param)  # noqa: E731
        params = jax.tree.map(lambda leaf: leaf[...], self.weights, is_leaf=is_param)
        return self.head(self.encoder.apply({"params": params}, tokens))


@nnx.jit
def train_step(model, optimizer, tokens, tags):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tags).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


model = Tagger(jf.ModelConfig(vocab_size=20, max_len=8, width=16, layers=1, heads=2), nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
tokens = jax.random.randint(jax.random.key(0), (16, 8), 0, 20)
losses = [float(train_step(model, optimizer, tokens, tokens % 2)) for _ in range(30)]
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
