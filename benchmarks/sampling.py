"""Times the sampler beside stock `generate`, on 8 samples of each of 8 GSM8K questions.

    python -m benchmarks.sampling test.jsonl [--model NAME] [--new-tokens 256] [--batch 16 --batch 64]

Both sides load the model and draw from its whole distribution at temperature 1: in fp32 on a CPU, in bf16 on a GPU.
A token counts up to its sample's stop. distrain's time includes its check of the sampler.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import distrain

QUESTIONS, SAMPLES = 8, 8


def ours(model: str, questions: list[str], new_tokens: int) -> int:
    samples = distrain.generate(model, questions, new_tokens, SAMPLES, temperature=1, top_p=1.0)
    return sum(len(sample.ids) for sample in samples)


def stock(name: str, questions: list[str], new_tokens: int, batch_size: int) -> int:
    """Questions of like length share a batch, so that little is padded."""
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": each}] for each in sorted(questions, key=len) for _ in range(SAMPLES)]
    stops, tokens = torch.tensor(model.generation_config.eos_token_id), 0
    torch.manual_seed(0)
    for first in range(0, len(chats), batch_size):
        batch = chats[first : first + batch_size]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": new_tokens}
        new_BL = model.generate(**inputs.to(device), **settings)[:, inputs["input_ids"].shape[1] :].cpu()
        is_stop_BL = torch.isin(new_BL, stops).long()
        tokens += int((is_stop_BL.cumsum(1) - is_stop_BL == 0).sum())
    return tokens


def speed_of(side: str, work: Callable[[], int]) -> float:
    """Prints its line of the table."""
    started, cpu_started = time.perf_counter(), time.process_time()
    tokens = work()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    print(f"| {side} | {tokens:,} | {seconds:.1f} | {cpu_seconds:.1f} | {tokens / seconds:,.0f} |", flush=True)
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="a file of openai/grade-school-math")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--batch", type=int, action="append", help="stock's batch size; default: 8, 16, 32 and 64")
    args = parser.parse_args()
    lines = args.gsm8k.read_text(encoding="utf-8").splitlines()[:QUESTIONS]
    task = (args.model, [json.loads(line)["question"] for line in lines])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    distrain.generate(args.model, "Hi", 1)  # so that neither side pays for imports or a download
    print("| side | tokens | s | CPU s | tokens/s |\n" + "| --- " * 5 + "|")
    own = speed_of("distrain", functools.partial(ours, *task, args.new_tokens))
    peers = {
        size: speed_of(f"generate, batches of {size}", functools.partial(stock, *task, args.new_tokens, size))
        for size in args.batch or (8, 16, 32, 64)
    }
    best = max(peers, key=peers.__getitem__)
    print(f"\n{own / peers[best]:.2f}x the speed of generate in batches of {best}")


if __name__ == "__main__":
    main()
