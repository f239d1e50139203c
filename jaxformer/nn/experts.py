"""A dropless mixture of experts, in place of the feed-forward layer."""

import functools
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxformer.config import ModelConfig
from jaxformer.config.model import GATED
from jaxformer.nn import routing
from jaxformer.nn.axes import partition_spec
from jaxformer.nn.costs import Costs, Workload
from jaxformer.nn.feed_forward import ACTIVATIONS, FeedForward
from jaxformer.nn.grouped_matmul import GroupedMatmul, Tiles
from jaxformer.nn.kernels.shards import is_local, is_ours, mesh_of
from jaxformer.nn.layer import current_layer
from jaxformer.nn.linear import Projection
from jaxformer.nn.recording import record
from jaxformer.nn.roles import initializer
from jaxformer.nn.weights import parameter


class MixtureOfExperts(nn.Module):
    """[batch, length, width] to the same shape: the weighted sum of each token's experts."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        config, moe = self.config, self.config.moe
        chex.assert_shape(x, (None, None, config.width))
        routes = self._route(x)
        y = Experts(config, name="experts")(x, routes.chosen, routes.weights)
        if moe.shared_experts:
            shared = FeedForward(_shared_config(config), name="shared")(x)
            if moe.shared_gate:
                gate = Projection(config, 1, "router", use_bias=False, name="shared_gate")
                shared *= jax.nn.sigmoid(gate(x.astype(jnp.float32)))
            y += shared
        return y

    @nn.nowrap
    def _route(self, x: jax.Array) -> routing.Routes:
        """Padding goes to no expert, and counts in no loss."""
        moe, padding = self.config.moe, current_layer().padding
        assert moe.experts is not None
        real = jnp.ones(x.shape[:2], bool) if padding is None else padding
        router = Projection(self.config, moe.experts, "router", use_bias=False, name="router")
        with jax.default_matmul_precision("highest"):  # A rounded logit can change the choice.
            logits = router(x.astype(jnp.float32))
        bias = None
        if moe.balance_bias:
            zeros = nn.initializers.zeros
            bias = parameter(self, "balance_bias", zeros, (moe.experts,), (None,), role="balance")
        routes = routing.route(moe, logits, bias)
        probabilities = record(self, "router_probabilities", routes.probabilities)
        if probabilities is not routes.probabilities:
            routes = routing.reroute(moe, logits, probabilities, bias)

        counts = routing.count_choices(routes, real).sum(axis=0)
        self.sow("metrics", "expert_load", (counts, counts.sum()))
        if moe.balance_loss:
            total, tokens = routing.balance_loss(moe, routes, real)
            self.sow("losses", "balance_loss", (moe.balance_loss * total, tokens))
        if moe.z_loss:
            total, tokens = routing.z_loss(logits, real)
            self.sow("losses", "router_z_loss", (moe.z_loss * total, tokens))
        if bias is not None:
            self.sow("losses", "balance_bias", routing.bias_loss(bias, counts, real))
        return routes._replace(chosen=jnp.where(real[..., None], routes.chosen, -1))

    @staticmethod
    def costs(config: ModelConfig, workload: Workload) -> Costs:
        """What a token leaves unused, and what the experts that it uses keep."""
        moe, width, hidden = config.moe, config.width, config.resolved_ffn_width
        assert moe.experts is not None
        widening = 2 if config.ffn in GATED else 1
        one = (widening + 1) * width * hidden + config.has_bias("ffn") * (widening * hidden + width)
        kept = moe.top_k * (2 * width + widening * hidden)
        kept += moe.shared_experts * widening * (moe.shared_width or hidden)
        return Costs(
            activation_bytes=kept * workload.itemsize,
            inactive_parameters=(moe.experts - moe.top_k) * one,
        )


def _shared_config(config: ModelConfig) -> ModelConfig:
    """Experts that every token uses add up to one wide feed-forward layer."""
    each = config.moe.shared_width or config.resolved_ffn_width
    return config.replace(ffn_width=config.moe.shared_experts * each)


_UP, _DOWN = ("experts", "embed", "mlp"), ("experts", "mlp", "embed")


class _Matrices(nn.Module):
    """One projection's weights for every expert: a kernel and, if the config has one, a bias."""

    config: ModelConfig
    inputs: int
    features: int
    axes: tuple[str, str, str]
    role: str

    @nn.compact
    def __call__(self) -> dict[str, jax.Array]:
        config, experts = self.config, self.config.moe.experts
        assert experts is not None
        init, shape = initializer(config, self.role, self.inputs), (self.inputs, self.features)
        kernel = parameter(self, "kernel", init, (experts, *shape), self.axes, role=self.role)
        if not config.has_bias("ffn"):
            return {"kernel": kernel}
        zeros, shape = nn.initializers.zeros, (experts, self.features)
        bias = parameter(self, "bias", zeros, shape, self.axes[::2], role="bias")
        return {"kernel": kernel, "bias": bias}


class Experts(nn.Module):
    """The routed experts, for any router. A choice of -1 goes to no expert."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        """x: [batch, length, width]. chosen, weights: [batch, length, top_k]. Returns as `x`."""
        config, width, hidden = self.config, self.config.width, self.config.resolved_ffn_width
        chex.assert_shape([chosen, weights], (*x.shape[:2], None))
        names = ("up", "gate") if config.ffn in GATED else ("up",)
        matrices = {n: _Matrices(config, width, hidden, _UP, "hidden", name=n)() for n in names}
        matrices["down"] = _Matrices(config, hidden, width, _DOWN, "output", name="down")()
        # Kept apart, since devices that share an expert's features would each add it.
        bias = matrices["down"].pop("bias", None)
        matrices = jax.tree.map(lambda matrix: matrix.astype(x.dtype), matrices)
        mix = functools.partial(_mix, config.ffn, current_layer().runtime.grouped_matmul)
        y = _on_each_device(mix, matrices, x, chosen, weights)
        if bias is not None:
            picked = chosen[..., None] == jnp.arange(len(bias))
            y += jnp.where(picked, weights[..., None], 0).sum(axis=-2) @ bias
        return y


def _mix(
    ffn: str,
    method: GroupedMatmul,
    matrices: Any,
    x: jax.Array,
    chosen: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """Runs the experts in `matrices`, and sums their outputs in float32."""
    top_k = chosen.shape[-1]
    tiles = Tiles.sort(chosen.reshape(-1, top_k), len(matrices["up"]["kernel"]), method)

    def project(name: str, rows: jax.Array) -> jax.Array:
        y = tiles.matmul(rows, matrices[name]["kernel"])
        return y + matrices[name]["bias"][tiles.owners, None] if "bias" in matrices[name] else y

    rows, activation = tiles.dispatch(x.reshape(-1, x.shape[-1])), ACTIVATIONS[ffn]
    hidden = project("up", rows)
    hidden = hidden * activation(project("gate", rows)) if ffn in GATED else activation(hidden)
    outputs = tiles.collect(project("down", hidden))
    return (outputs * weights.reshape(-1, top_k, 1)).sum(axis=1).reshape(x.shape)


def _on_each_device(
    mix: Any, matrices: Any, x: jax.Array, chosen: jax.Array, weights: jax.Array
) -> jax.Array:
    """Each device runs its own experts on its own rows of the batch, and the results are summed.

    Where the devices do not divide the experts, each holds a slice of every expert's features.
    """
    mesh = mesh_of(x)
    if is_local(mesh) or not is_ours(mesh):
        return mix(matrices, x, chosen, weights)  # type: ignore[no-any-return]
    experts, _, hidden = matrices["up"]["kernel"].shape
    (rows,) = partition_spec(("batch",), x.shape[:1], mesh.shape)
    by_expert, by_feature = partition_spec(("experts", "mlp"), (experts, hidden), mesh.shape)
    widening = {
        "kernel": PartitionSpec(by_expert, None, by_feature),
        "bias": PartitionSpec(by_expert, by_feature),
    }
    specs = {name: {key: widening[key] for key in own} for name, own in matrices.items()}
    specs["down"] = {"kernel": PartitionSpec(by_expert, by_feature)}

    def local(matrices: Any, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> Any:
        if by_expert:
            chosen -= jax.lax.axis_index(by_expert) * len(matrices["up"]["kernel"])
        return mix(matrices, x, chosen, weights)[None]

    parts = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(specs, *[PartitionSpec(rows)] * 3),
        out_specs=PartitionSpec(by_expert or by_feature, rows),
        check_vma=False,
    )(matrices, x, chosen, weights)
    return parts.sum(axis=0)  # type: ignore[no-any-return]
