"""Episodes with tools: ids are appended as sampled, results are context, and any layout gives the same run."""

import asyncio
import json

import pytest
import torch

import distrain
from benchmarks import tool_use
from benchmarks.chat_templates import tokenizer_for
from distrain.data.encode.call_format import CallFormat
from distrain.data.encode.template import ChatTemplate
from distrain.data.tool_prompts import find_tools, schema_of
from distrain.rollouts.episodes import run_episodes
from distrain.rollouts.requests import Completion, Request, Sampling
from distrain.rollouts.tools import Tools
from distrain.runtime.world import World
from tests.support import oracle, tiny
from tests.support.runs import EPS, Trial

TOKENIZER = tokenizer_for(tool_use.TEMPLATE.read_text())
STOP = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
BACK = "\n<|im_start|>tool\n{}<|im_end|>\n<|im_start|>assistant\n"


def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


def call(name="divide", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Scripted:
    """A sampler that writes each sample's next turn from a script, as far as its tokens allow."""

    def __init__(self, *scripts):
        self.turns, self.requests = [iter(script) for script in scripts], []

    def sample(self, requests, _):
        self.requests += requests
        return [[self._turn(request, number) for number in request.samples] for request in requests]

    def _turn(self, request, number):
        ids = [*TOKENIZER.encode(next(self.turns[number])), STOP][: request.max_new_tokens]
        return Completion(ids, [-1.0] * len(ids), ids[-1] != STOP)


def episodes_of(sampler, functions=(divide,), new_tokens=999, max_turns=8, positions=None):
    call_format = CallFormat(ChatTemplate(TOKENIZER, {}), list(map(schema_of, functions)))
    tools = Tools(find_tools(functions), call_format, max_turns, World(torch.device("cpu")))
    request = Request([7, 8, 9], new_tokens, key=5, samples=range(len(sampler.turns)))
    return run_episodes(sampler, [request], Sampling(1), tools, positions)[0]


def text_of(episode, *, sampled):
    return TOKENIZER.decode([id_ for id_, flag in zip(episode.ids, episode.is_sampled, strict=True) if flag == sampled])


def test_results_are_context_and_each_turn_goes_on_from_the_sampled_ids():
    sampler = Scripted(["At once."], [call(a=1, b=2), call(a=3, b=2), "1.5"])
    direct, calling = episodes_of(sampler)
    assert direct.messages == [{"role": "assistant", "content": "At once."}] and all(direct.is_sampled)
    assert text_of(calling, sampled=True) == f"{call(a=1, b=2)}<|im_end|>{call(a=3, b=2)}<|im_end|>1.5<|im_end|>"
    assert text_of(calling, sampled=False) == BACK.format(0.5) + BACK.format(1.5)
    assert calling.logprobs == [-1.0 if flag else 0.0 for flag in calling.is_sampled] and not calling.is_cut_off
    assert [message["role"] for message in calling.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    so_far = len(calling.ids) - len("1.5") - 1
    assert sampler.requests[-1] == Request([7, 8, 9, *calling.ids[:so_far]], 999 - so_far, 5, range(1, 2), so_far)


@pytest.mark.parametrize(
    ("written", "cause"),
    [(call(a=1, b=0), "division by zero"), (call(a=1), "missing 1 required"), (call("add"), "no tool add")],
    ids=["raises", "wrong arguments", "unknown"],
)
def test_an_error_goes_back_as_text(written, cause):
    (episode,) = episodes_of(Scripted([written, "Sorry."]))
    assert cause in episode.messages[1]["content"] and "{'error': " in text_of(episode, sampled=False)
    assert episode.messages[-1]["content"] == "Sorry."


@pytest.mark.parametrize("bound", ["max_turns", "new_tokens", "positions"])
def test_an_episode_that_cannot_read_its_result_ends_after_its_call(bound):
    first_turn = len(call(a=1, b=2)) + 1
    limit = {"max_turns": 1, "new_tokens": first_turn + 5, "positions": first_turn + 8}[bound]
    (episode,) = episodes_of(Scripted([call(a=1, b=2)]), **{bound: limit})
    assert episode.is_cut_off and episode.is_sampled == [True] * first_turn and len(episode.messages) == 1


def test_async_tools_are_awaited_together():
    everyone = asyncio.Barrier(3)

    async def meet() -> str:
        await asyncio.wait_for(everyone.wait(), 30)
        return "met"

    episodes = episodes_of(Scripted([call("meet") * 2, "A"], [call("meet"), "B"]), [meet])
    assert [message["content"] for each in episodes for message in each.messages if message["role"] == "tool"] == [
        "met"
    ] * 3


KEYS = {"objective__name": "grpo", "objective__rewards": [f"{__file__}:parity"], "data__eval": None}
KEYS |= {"rollout__tools": ["benchmarks.tool_use:look_up"], "rollout__samples": 4, "rollout__max_new_tokens": 40}
ROWS = [{"prompt": tool_use.question(key)} for key in ("111", "222", "333")]


def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]


@pytest.mark.slow
def test_a_run_with_tools_is_plain_pytorch_on_its_own_tokens_and_the_same_on_two_ranks(tmp_path):
    model = tool_use.imitating_model(tmp_path, ["111", "222"], seed=0, steps=40, share_of_calls=1)
    keys, seen = KEYS | {"train__steps": 1, "objective__average": "constant", "optim__lr": 1e-3}, []

    def noting(completion_ids, completions, **_):
        seen.extend(zip(completion_ids, completions, strict=True))
        return parity(completion_ids)

    one = Trial(tmp_path / "one", model, ROWS, **keys)
    recipe = distrain.load_recipe(one.file, one.words()[1:])
    distrain.train(recipe.model_copy(update={"objective": recipe.objective.model_copy(update={"rewards": (noting,)})}))
    assert sum(any(message["role"] == "tool" for message in messages) for _, messages in seen) >= 4
    stock, tokenizer = oracle.load(model), tool_use.PreTrainedTokenizerFast.from_pretrained(model)
    rewards_GS = torch.tensor(parity([ids for ids, _ in seen])).view(3, 4)
    advantages = ((rewards_GS - rewards_GS.mean(1, keepdim=True)) / (rewards_GS.std(1, keepdim=True) + 1e-4)).flatten()
    for at, (ids, _) in enumerate(seen):
        options = {"tools": [tool_use.look_up], "add_generation_prompt": True}
        prompt = tokenizer.apply_chat_template(ROWS[at // 4]["prompt"], **options)["input_ids"]
        row = {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + _without_results(ids, tokenizer)}
        (advantages[at] * oracle.summed_loss(stock, row) / (12 * 40)).backward()
    torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
    torch.optim.AdamW(stock.parameters(), 1e-3, eps=EPS, weight_decay=0).step()
    torch.testing.assert_close(oracle.load(one.out / "final").state_dict(), stock.state_dict(), atol=2e-5, rtol=0)
    two = Trial(tmp_path / "two", model, ROWS, **keys).train(2, layout__engine="fsdp")
    torch.testing.assert_close(two.weights(), one.weights(), atol=2e-5, rtol=0)


def _without_results(ids, tokenizer):
    """The template's text lies between a stop token and the line that opens the next answer."""
    labels, is_context = [], False
    for id_ in ids:
        labels.append(-100 if is_context else id_)
        opens_answer = tokenizer.decode(ids[: len(labels)]).endswith("<|im_start|>assistant\n")
        is_context = not opens_answer if is_context else id_ == tokenizer.eos_token_id
    return labels


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "the tokenizer has no chat template"),
        ({"data__prompt_format": "Q: {prompt}"}, "needs prompts in the chat template"),
        ({"data__chat_template": "firefly"}, "does not render tool calls"),
    ],
    ids=["no template", "a format", "no calls"],
)
def test_tools_that_the_model_could_not_call_are_refused(tmp_path, capsys, keys, cause):
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model"), [{"prompt": "Hi"}], **KEYS)
    assert cause in trial.refusal(capsys, **keys)
