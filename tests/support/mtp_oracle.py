"""Multi-token prediction in plain PyTorch, on the stock `MtpModel`. It shares no code with distrain."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers.modeling_layers import MtpModel

from tests.support import oracle, tiny


def save_base(folder, kind):
    """A tiny model with one MTP layer, stored as DeepSeek-V3's is, or as Qwen3-Next's if it has layer types."""
    kinds = tiny.config_keys(kind).get("layer_types")
    tiny.save_model(folder, kind, num_hidden_layers=3, **{"layer_types": [*kinds, "full_attention"]} if kinds else {})
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    own = [torch.randn(32, 64) / 8, *torch.rand(3, 32).add(0.5).unbind()]
    if kinds:
        tensors = {name.replace("model.layers.2.", "mtp.layers.0."): tensor for name, tensor in tensors.items()}
        names = [f"mtp.{part}" for part in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
        config["layer_types"] = kinds
    else:
        parts = ("eh_proj", "enorm", "hnorm", "shared_head.norm", "embed_tokens", "shared_head.head")
        names = [f"model.layers.2.{part}" for part in parts]
        own += [tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]]
    tensors |= {f"{name}.weight": tensor.clone() for name, tensor in zip(names, own, strict=True)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    return folder


def load(folder, **options):
    """The stock model, with its stock MTP layers as `.drafter`."""
    model = oracle.load(folder, **options)
    config = model.config.get_text_config()
    if not hasattr(config, "num_mtp_layers"):  # Qwen's published configs do not say
        config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    first = config.num_hidden_layers
    after_the_last = [rf"model\.layers\.{number}\." for number in (first, first + 1)]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", *after_the_last]
    drafter = MtpModel.from_pretrained(model)
    drafter.config._attn_implementation = drafter.config._experts_implementation = "eager"
    model.drafter = drafter
    return model


def summed_losses(model, row):
    """The summed cross-entropy of the next token, and then that of each depth. `loss_weight` multiplies them."""
    ids, labels, drafter = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"]), model.drafter
    weights = torch.tensor(row.get("loss_weight", 1.0)).expand(len(labels))
    output = model(input_ids=ids, use_cache=False, output_hidden_states=True)
    all_logits, hidden = [output.logits], output.hidden_states[-1]
    for depth, layer in enumerate(drafter.layers, 1):
        embedded, positions = drafter.embed_tokens(ids[:, depth:]), torch.arange(depth, len(labels))[None]
        masks = drafter.create_masks_for_mtp_layer(depth - 1, embedded, None, positions)
        hidden = layer(
            embedded, hidden[:, :-1], drafter.rotary_emb(embedded, positions), *masks.values(), positions, None
        )
        all_logits.append(model.get_output_embeddings()(hidden))
    return [
        F.cross_entropy(logits[0, :-1], labels[ahead:], reduction="none") @ weights[ahead:]
        for ahead, logits in enumerate(all_logits, 1)
    ]


def row_losses(model, row, rows):
    """A row's part of a step's next-token loss, and of its MTP loss. It must be longer than the depth."""
    counts = [sum(label != -100 for each in rows for label in each["labels"][ahead:]) for ahead in range(1, 4)]
    own, *by_depth = (total / count for total, count in zip(summed_losses(model, row), counts, strict=False))
    return own, sum(by_depth) / len(by_depth)


def row_loss(weight):
    """For `oracle.train`."""

    def loss(model, row, rows):
        own, mtp = row_losses(model, row, rows)
        return own + weight * mtp

    return loss


def assert_like_oracle(trial, model, figures, tolerance=2e-4):
    """As `runs.assert_like_oracle`, with the MTP layers that stock transformers loads from the result."""
    for line, expected in zip(trial.steps(), figures, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=tolerance)
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(oracle.evaluate(model, trial.rows), rel=tolerance)
    torch.testing.assert_close(load(trial.out / "final").state_dict(), model.state_dict(), atol=tolerance, rtol=0)
