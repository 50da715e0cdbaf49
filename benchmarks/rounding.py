"""How much of a small update a result in bf16 keeps: recipes/dpo.py, as a merged adapter and in full.

python -m benchmarks.rounding FOLDER [--pairs 200] [--only adapter|full]

Each run trains in bf16. Stock transformers then loads its master weights, its default result, and the master weights
rounded to nearest, and scores new pairs of the recipe's kind. The arithmetic of the scoring is fp32, so that its own
rounding does not hide that of the weights. On a CPU without bf16, run it under the emulated GPU.
"""

import argparse
import calendar
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from distrain import load_recipe
from distrain.cli import main as distrain

RECIPE = Path(__file__).parent.parent / "recipes" / "dpo.py"
RUNS = {"adapter": [], "full": ["model.lora=null", "optim.lr=5e-7"]}
BATCH_ROWS = 16
Row = tuple[list[int], int]  # the ids, and where the answer starts


def new_pairs(count: int) -> Iterator[tuple[str, str, str]]:
    """A prompt, a chosen and a rejected answer. The years are none that the recipe trains on."""
    draw = random.Random(0)
    for _ in range(count):
        year, (month, day) = draw.randrange(1950, 1990), draw.sample(range(1, 13), 2)
        name, opening = calendar.month_name[month], draw.choice(["We met on", "Last serviced:", "The parcel left on"])
        date = draw.choice([f"{name} {day}, {year}", f"{day} {name} {year}"])
        swapped, late = f"{year}-{day:02}-{month:02}", f"{year}-{month % 12 + 1:02}-{day:02}"
        rejected = draw.choice([swapped, swapped, late, f"It is some day in {name}."])
        yield f"{opening} {date}. Date?", f"{year}-{month:02}-{day:02}", rejected


def as_row(tokenizer: Any, prompt: str, answer: str) -> Row:
    chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    return [*chat["input_ids"], *tokenizer.encode(answer), tokenizer.eos_token_id], len(chat["input_ids"])


@torch.no_grad()
def log_probabilities(model: Any, rows: list[Row]) -> torch.Tensor:
    """Of each row's answer. The system prompt is run once a batch, and the head only where an answer is."""
    columns, sums = zip(*(ids for ids, _ in rows), strict=False), []
    shared = next(at for at, column in enumerate(columns) if len(set(column)) > 1)
    for first in range(0, len(rows), BATCH_ROWS):
        batch = rows[first : first + BATCH_ROWS]
        cache = model.model(torch.tensor([batch[0][0][:shared]]), use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(batch))
        inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[shared:-1]) for ids, _ in batch], batch_first=True)
        hidden = model.model(inputs, past_key_values=cache).last_hidden_state
        answers = [hidden[at, start - shared - 1 : len(ids) - shared - 1] for at, (ids, start) in enumerate(batch)]
        targets = torch.tensor([token for ids, start in batch for token in ids[start:]])
        losses = torch.nn.functional.cross_entropy(model.lm_head(torch.cat(answers)), targets, reduction="none")
        sums += [-part.sum() for part in losses.split([len(answer) for answer in answers])]
    return torch.stack(sums)


def kept_share(model: Any, masters: Any, base: Any) -> float:
    """The model's update, projected on that of the master weights."""
    kept = whole = 0.0
    for ours, exact, start in zip(model.parameters(), masters.parameters(), base.parameters(), strict=True):
        update = (exact - start).double()
        kept, whole = kept + ((ours - start) * update).sum().item(), whole + update.square().sum().item()
    return kept / whole


def load(folder: str | Path, dtype: torch.dtype) -> Any:
    """With its weights rounded to `dtype` as they are loaded, and then held in fp32."""
    weights = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.load_state_dict(weights)
    return model.requires_grad_(False)


def train_and_export(folder: Path, overrides: list[str]) -> tuple[Path, Path]:
    """Returns the folders of the master weights and of the default result."""
    run, masters, default = folder / "run", folder / "masters", folder / "merged"
    commands = [[RECIPE, f"output_dir={run}", "train.precision=bf16", "train.eval_every=null", *overrides]]
    commands.append(["export", run, masters, "--merge", "--dtype", "fp32"])
    if not overrides:
        commands.append(["export", run, default, "--merge"])
    for words in commands if not masters.exists() else ():
        if status := distrain(list(map(str, words))):
            raise SystemExit(status)
    return masters, default if default.exists() else run / "final"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the runs and their exports, which a second call uses again")
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--only", choices=RUNS, help="one of the two runs")
    args, recipe = parser.parse_args(), load_recipe(RECIPE)
    results = {name: train_and_export(args.folder / name, RUNS[name]) for name in RUNS if args.only in (None, name)}
    tokenizer, base = AutoTokenizer.from_pretrained(recipe.model.path), load(str(recipe.model.path), torch.float32)
    rows = [as_row(tokenizer, prompt, answer) for prompt, *answers in new_pairs(args.pairs) for answer in answers]
    reference, beta = log_probabilities(base, rows), recipe.objective.resolved_beta
    print("| run | weights | update kept | reward margin | held-out loss |\n| --- | --- | --- | --- | --- |")
    for name, (exact, default) in results.items():
        masters = load(exact, torch.float32)
        for weights, folder in (("master", None), ("default result", default), ("rounded to nearest", exact)):
            model = load(folder, torch.bfloat16) if folder else masters
            rewards = beta * (log_probabilities(model, rows) - reference)
            margins = rewards[0::2] - rewards[1::2]
            error, loss = margins.std() / len(margins) ** 0.5, -torch.nn.functional.logsigmoid(margins).mean()
            kept = kept_share(model, masters, base)
            print(f"| {name} | {weights} | {kept:.1%} | {margins.mean():.4f} ± {error:.4f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
