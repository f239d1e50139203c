"""Mixtral: Mistral with a mixture of experts in every layer."""

import dataclasses
from collections.abc import Container

from jaxformer.config import ModelConfig
from jaxformer.hub.families import experts, llama, mistral
from jaxformer.hub.family import Json, Table


def read(settings: Json, stored: Container[str] | None) -> Json:
    moe = experts.read(settings, "num_local_experts") | {"renormalize": True}
    return mistral.read(settings, stored) | {"moe": moe}


def write(config: ModelConfig) -> Json:
    keys = experts.write(config, "num_local_experts") | experts.write_balance(config)
    return mistral.write(config) | keys


def table(config: ModelConfig) -> Table:
    parts = {"gate": "w1", "up": "w3", "down": "w2"}
    return llama.table_with(experts.rows("block_sparse_moe", parts))


FAMILY = dataclasses.replace(
    mistral.FAMILY,
    model_type="mixtral",
    title="Mixtral",
    architectures=llama.architectures("Mixtral"),
    defaults=mistral.FAMILY.defaults
    | {
        "rope_theta": 1_000_000.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    },
    aliases={"num_experts": "num_local_experts"},
    read=read,
    write=write,
    table=table,
)
