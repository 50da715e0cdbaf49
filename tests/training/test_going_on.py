"""Going on from earlier work: `model.adapter`, branches that anneal, and upcycling."""

import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import oracle, tiny
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

slow = pytest.mark.slow


def peft_adapter(folder, base, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings
    )
    peft.get_peft_model(oracle.load(base), config).save_pretrained(folder)
    return folder


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(oracle.load(base), adapter, is_trainable=True)


@pytest.mark.parametrize(
    ("kind", "settings", "ranks", "keys"),
    [
        ("llama", {}, 1, {}),
        ("qwen3", {"modules_to_save": ["lm_head"], "use_dora": True}, 1, {}),
        pytest.param("llama", {"use_rslora": True}, 2, {"layout__engine": "zero3"}, marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_of_stock_peft_goes_on_as_one_adapter_and_is_not_needed_to_resume(
    tmp_path, model_of, kind, settings, ranks, keys
):
    adapter = peft_adapter(tmp_path / "adapter", base := model_of(kind), **settings)
    model = with_adapter(base, adapter)
    trial = Trial(tmp_path, None, model__adapter=adapter).train(ranks, train__stop_at_step=1, **keys)
    shutil.rmtree(adapter)
    assert_like_oracle(trial.train(), model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS))
    result = with_adapter(base, trial.out / "final")
    assert result.peft_config["default"].base_model_name_or_path == str(base)
    torch.testing.assert_close(result.state_dict(), model.state_dict(), atol=2e-4, rtol=0)


def test_a_qlora_run_goes_on_quantized_and_its_recipe_can_be_used_again(tmp_path, model_of, capsys):
    keys = {"model__lora": {"rank": 2, "targets": "q_proj"}, "model__quantize": "nf4"}
    first = Trial(tmp_path / "first", model_of("llama"), **keys).train()
    alone = Trial(tmp_path / "alone", None, model__adapter=first.out, train__steps=1).train()
    again = Trial(tmp_path / "again", model_of("llama"), model__adapter=first.out, train__steps=1, **keys).train()
    assert alone.steps()[0]["loss"] == pytest.approx(first.evaluations()[-1]["eval_loss"], rel=1e-5)
    assert_same_run(again, alone, exactly=True)
    assert "model.lora.rank is not that of model.adapter" in again.refusal(capsys, "--overwrite", model__lora__rank=4)
    assert "A whole model goes in model.path" in alone.refusal(capsys, "--overwrite", model__adapter=first.model)


def test_a_moved_base_is_named_in_path(tmp_path, model_of):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    adapter = peft_adapter(tmp_path / "adapter", base)
    stacked = Trial(tmp_path / "stacked", adapter, model__lora__rank=2, train__steps=1).train()
    moved = Trial(tmp_path / "moved", base.rename(tmp_path / "there"), model__adapter=adapter, train__steps=1).train()
    assert moved.steps()[0]["loss"] == pytest.approx(stacked.steps()[0]["loss"], rel=1e-5)


@pytest.mark.parametrize(("ranks", "keys"), [(1, {}), pytest.param(2, {"layout__engine": "zero2"}, marks=slow)])
def test_annealing_keeps_the_optimizer_and_restarts_the_schedule(tmp_path, model_of, capsys, ranks, keys):
    origin = Trial(tmp_path / "origin", model_of("llama"), train__global_batch_size=3).train()
    anneal = {"checkpoint__resume_from": origin.out, "checkpoint__restart_schedule": True, "optim__schedule": "linear"}
    trial = Trial(
        tmp_path / "anneal", origin.model, tiny.make_rows(seed=1), train__steps=2, train__global_batch_size=4, **anneal
    )
    trial.train(ranks, train__stop_at_step=1, **keys).train()
    assert "jumps" not in capsys.readouterr().out
    model, rates = oracle.load(trial.model), [RATE] * 4 + [RATE / 2]
    assert_like_oracle(trial, model, oracle.train(model, origin.batches(3) + trial.batches(4, 2), rates, eps=EPS)[3:])
    trial.train(output_dir=tmp_path / "faster", optim__lr=0.05)
    assert "warning: The learning rate jumps from 0.01 to 0.05" in capsys.readouterr().out


def test_a_branch_on_other_data_keeps_the_trained_tokenizer(tmp_path):
    model = {
        "config": tiny.config_keys("llama", vocab_size=320),
        "tokenizer": {"vocab_size": 280},
        "special_tokens": {"bos": "<s>"},
    }
    keys = {"data__max_length": 16, "train__global_batch_size": 2} | {
        f"model__{key}": value for key, value in model.items()
    }
    origin = Trial(
        tmp_path / "origin", None, [{"text": "the cat sat on the mat with another cat " * 9}], **keys
    ).train()
    keys |= {"checkpoint__resume_from": origin.out, "checkpoint__restart_schedule": True}
    trial = Trial(tmp_path / "branch", None, [{"text": "zwölf Boxkämpfer jagen Viktor quer " * 9}], **keys)
    trial.train(train__stop_at_step=1).train()
    vocabularies = [AutoTokenizer.from_pretrained(run.out / "final").get_vocab() for run in (origin, trial)]
    assert vocabularies[0] == vocabularies[1]


@pytest.mark.parametrize(
    ("kind", "moe", "ranks", "keys"),
    [
        ("qwen3", "qwen3_moe", 1, {}),
        ("mistral", "mixtral", 1, {}),
        pytest.param("llama", "mixtral", 2, {"layout__engine": "fsdp", "layout__expert_parallel": 2}, marks=slow),
    ],
)
def test_an_upcycled_model_starts_at_the_dense_loss_and_its_experts_diverge(tmp_path, model_of, kind, moe, ranks, keys):
    trial = Trial(tmp_path, model_of(kind), model__upcycle={"model_type": moe, "num_experts": 4})
    trial.train(ranks, train__stop_at_step=1, **keys).train()
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(oracle.load(trial.model), trial.rows), rel=1e-5)
    result = oracle.load(trial.out / "final")
    assert (result.config.model_type, result.config.num_experts) == (moe, 4)
    assert oracle.evaluate(result, trial.rows) == pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-4)
    assert torch.pdist(result.model.layers[0].mlp.experts.down_proj.flatten(1)).min() > 0.01


@pytest.mark.parametrize(
    ("kind", "upcycle", "words"),
    [
        ("qwen3", {"model_type": "mixtral"}, "only one of them has model.layers.0.self_attn.q_norm"),
        ("qwen3", {"model_type": "qwen3_moe", "moe_intermediate_size": 8}, "would have the shape"),
        ("granite", {"model_type": "mixtral"}, "they give different logits"),
        ("llama", {"model_type": "mistral"}, "num_experts is not a key of MistralConfig"),
        ("llama", {}, "needs an MoE's model_type"),
    ],
)
def test_a_pair_that_does_not_match_is_refused(tmp_path, model_of, capsys, kind, upcycle, words):
    assert words in Trial(tmp_path, model_of(kind)).refusal(capsys, model__upcycle={"num_experts": 4} | upcycle)
