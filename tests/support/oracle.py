"""Plain PyTorch on stock transformers, a row at a time. It shares no code with distrain."""

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM


def load(folder, model_class=AutoModelForCausalLM):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class.from_pretrained(folder, **options)


def summed_loss(model, row):
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]
    return F.cross_entropy(logits[:-1].float(), torch.tensor(row["labels"][1:]), reduction="sum")


def targets_in(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


@torch.no_grad()
def evaluate(model, rows):
    return sum(summed_loss(model.eval(), row) for row in rows).item() / targets_in(rows)


def logprobs_in_generate(model, prompt, ids, temperature=1.0):
    """Of `ids`, when stock `generate` is made to write them after the prompt alone."""
    inputs = torch.tensor([prompt])
    found = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        prefix_allowed_tokens_fn=lambda _, so_far: [ids[len(so_far) - len(prompt)]],
        **{"max_new_tokens": len(ids), "do_sample": False, "use_cache": True},
        **{"output_logits": True, "return_dict_in_generate": True},
    )
    return (torch.cat(found.logits) / temperature).log_softmax(1)[range(len(ids)), ids]


def _routing_terms(logits, chosen, is_sigmoid):
    experts = logits.shape[1]
    scores = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True) if is_sigmoid else logits.softmax(1)
    counts = torch.bincount(chosen.flatten(), minlength=experts)
    return experts * (counts / counts.sum() * scores.mean(0)).sum(), logits.logsumexp(1).square().mean(), counts


def train(
    model,
    batches,
    rates,
    *,
    sgd=False,
    clip=1.0,
    decay=0.0,
    eps=1e-8,
    balance=0.0,
    z_loss=0.0,
    bias_rate=0.0,
    row_loss=None,
    scale_and_decay=None,
):
    """Trains `model` in place, and returns each step's figures.

    `row_loss(model, row, rows)` is a row's part of the step's loss. `scale_and_decay(name)` may give a weight its own.
    """
    row_loss = row_loss or (lambda model, row, rows: summed_loss(model, row) / targets_in(rows))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = []
    for name, p in trained.items():
        scale, own_decay = scale_and_decay(name) if scale_and_decay else (1, None)
        usual_decay = decay * (p.ndim > 1 and not name.endswith("bias"))
        groups.append({"params": [p], "scale": scale, "weight_decay": usual_decay if own_decay is None else own_decay})
    optimizer = torch.optim.SGD(groups, lr=0) if sgd else torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=eps)
    routers = [module for module in model.modules() if type(module).__name__.lower().endswith("topkrouter")]
    seen, figures = [], []
    hooks = [router.register_forward_hook(lambda _, __, output: seen.append(output)) for router in routers]
    for rows, rate in zip(batches, rates, strict=True):
        tokens = sum(len(row["input_ids"]) for row in rows)
        loss = balance_loss = z = torch.zeros(())
        counts = [0] * len(routers)
        for row in rows:
            seen.clear()
            loss = loss + row_loss(model.train(), row, rows)
            for layer in range(len(routers)):  # a row of several documents has run once for each
                output = [torch.cat(parts) for parts in zip(*seen[layer :: len(routers)], strict=True)]
                logits, _, chosen = output if output[0].is_floating_point() else output[::-1]
                terms = _routing_terms(logits, chosen, hasattr(routers[layer], "e_score_correction_bias"))
                share = len(logits) / tokens / len(routers)
                balance_loss, z, counts[layer] = (
                    balance_loss + share * terms[0],
                    z + share * terms[1],
                    counts[layer] + terms[2],
                )
        optimizer.zero_grad()
        (loss + balance * balance_loss + z_loss * z).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), clip or float("inf"))
        for group in optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        optimizer.step()
        for router, count in zip(routers, counts, strict=True) if bias_rate else ():
            router.e_score_correction_bias += bias_rate * torch.sign(count.float().mean() - count)
        figures.append({"loss": loss.item(), "grad_norm": norm.item(), "tokens": tokens, "lr": rate})
        if routers:
            busiest = max((count.max() / count.float().mean()).item() for count in counts)
            figures[-1] |= {"balance_loss": balance_loss.item(), "expert_load_max": busiest}
    for hook in hooks:
        hook.remove()
    return figures
