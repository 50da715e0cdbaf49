"""Users' own model classes."""

import os
import time

import torch
from torch import nn
from transformers import LlamaForCausalLM, LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from tests.support.tiny import VOCABULARY

FAULT_TOKEN = VOCABULARY - 1  # in no row unless a test puts it there


class TokenRouted(nn.Module):
    """Tokens below 50 go to expert 0 and the rest to expert 1, so expert 2 is always idle. Idle experts do not run."""

    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.gain = nn.Parameter(torch.full((width,), 0.5))  # `_init_weights` knows nothing of it
        self.choice = None

    def forward(self, hidden):
        output = torch.zeros_like(hidden)
        for index, expert in enumerate(self.experts):
            if (chosen := self.choice == index).any():
                output[chosen] = expert(hidden[chosen]).to(output.dtype)
        return output * self.gain


class IdleExperts(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = TokenRouted(config.hidden_size)
        self.never_used = nn.Linear(4, 4)
        self.post_init()

    def forward(self, input_ids, labels=None, **kwargs):
        for layer in self.model.layers:
            layer.mlp.choice = (input_ids >= 50).long()
        output = super().forward(input_ids, labels=labels, **kwargs)
        if labels is not None:
            output.loss = output.loss + self.model.layers[0].mlp.gain.sum()
        return output


class Faulty(LlamaForCausalLM):
    """Does what $FAULT says in the training passes that hold FAULT_TOKEN."""

    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        fault = os.environ.get("FAULT")
        if fault == "mixes rows":
            output.logits = output.logits + 3 * output.logits.mean(0, keepdim=True)
        if not (self.training and (input_ids == FAULT_TOKEN).any()):
            return output
        if fault == "nan loss":
            output.logits = output.logits * torch.nan
        elif fault == "nan gradient":
            output.logits.register_hook(lambda gradient: gradient * torch.nan)
        elif fault == "overflow":  # in fp16, at the first few loss scales
            output.logits.register_hook(lambda gradient: gradient * 512 / 512)
        elif fault == "raise":
            raise ArithmeticError("the planted fault")
        elif fault == "memory":
            torch.empty(1 << 50, dtype=torch.uint8, device=input_ids.device)
        elif fault == "stall":
            time.sleep(600)
        return output


class PartlyFrozen(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.freeze()

    def freeze(self):
        self.model.embed_tokens.requires_grad_(False)
        self.model.layers[0].requires_grad_(False)
        return self


class WithFrozenExtra(LlamaForCausalLM):
    """It has a frozen weight that no stock Llama's files hold."""

    def __init__(self, config):
        super().__init__(config)
        self.mixer = nn.Linear(config.vocab_size, config.vocab_size, bias=False).requires_grad_(False)

    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = output.logits + self.mixer(output.logits)
        return output


class WithoutGenerate(LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = LlamaModel(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **kwargs):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids, **kwargs).last_hidden_state))
