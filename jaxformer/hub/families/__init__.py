"""The families that we import and export, by their `model_type`."""

from jaxformer.hub.families import (
    bart,
    bert,
    deepseek_v3,
    distilbert,
    gemma2,
    gemma3,
    gpt2,
    gpt_neox,
    llama,
    marian,
    mistral,
    mixtral,
    olmo2,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_next,
    roberta,
    t5,
)
from jaxformer.hub.families.causal_classifier import with_classifier

# A model exports as one of these if it can, unless `model.hf_model_type` names another family.
USUAL = {
    module.FAMILY.model_type: with_classifier(module.FAMILY)
    for module in (gpt2, llama, qwen2, bert, t5, bart, marian)
}
FAMILIES = USUAL | {
    family.model_type: with_classifier(family)
    for family in (
        mistral.FAMILY,
        mixtral.FAMILY,
        qwen3.FAMILY,
        qwen3_moe.FAMILY,
        qwen3_next.FAMILY,
        olmo2.FAMILY,
        gemma2.FAMILY,
        gemma3.FAMILY,
        gpt_neox.FAMILY,
        deepseek_v3.FAMILY,
        roberta.FAMILY,
        roberta.XLM_FAMILY,
        distilbert.FAMILY,
    )
}
