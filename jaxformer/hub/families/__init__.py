"""The families that we import and export, by their `model_type`."""

from jaxformer.hub.families import bart, bert, gpt2, llama, marian, qwen2, t5

FAMILIES = {
    module.FAMILY.model_type: module.FAMILY
    for module in (gpt2, llama, qwen2, bert, t5, bart, marian)
}
