"""A model class that freezes some weights."""

from transformers import LlamaForCausalLM


class FrozenEmbedding(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.requires_grad_(False)
        self.model.layers[0].mlp.requires_grad_(False)
