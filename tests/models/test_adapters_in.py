"""An adapter that stock PEFT made starts from PEFT's loss, or is refused with a fix that works."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import oracle, published, tiny
from tests.support.published import edit_json, stock_class, tensors_in
from tests.support.runs import Trial

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(folder, model, **settings):
    torch.manual_seed(0)
    settings = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "down_proj"]} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for tensor in filter(lambda tensor: tensor.requires_grad, adapted.parameters()):
        tensor.data += 0.1 * torch.randn_like(tensor)
    adapted.save_pretrained(str(folder))
    return folder


def assert_starts_like(tmp_path, adapter, stock):
    """A run at learning rate 0 starts from the adapted model, and leaves it merged."""
    trial = Trial(tmp_path, adapter, train__steps=1, moe__balance="none").train(optim__lr=0)
    expected, final = oracle.evaluate(stock, trial.rows), trial.out / "final"
    assert trial.steps()[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert oracle.evaluate(oracle.load(final, stock_class(final)), trial.rows) == pytest.approx(expected, rel=1e-5)
    return final


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", {"init_lora_weights": "olora"}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),  # which unties it
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gpt2", {"init_lora_weights": "pissa", "target_modules": ["c_attn", "c_proj"]}),
                ("llama", {"init_lora_weights": "olora", "use_dora": True}),
                ("llama", {"init_lora_weights": "orthogonal", "rank_pattern": {"q_proj": 2}, "use_rslora": True}),
                ("llama", {"init_lora_weights": "mica"}),
                ("llama", {"target_modules": r".*\.1\..*_proj", "trainable_token_indices": [5, 7], "task_type": None}),
                ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
                ("qwen3", {"target_modules": ["embed_tokens", "q_proj"]}),
                ("qwen3", {"trainable_token_indices": list(range(3, 50))}),
                ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
                ("qwen2", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]}),
                ("qwen3_moe", {"target_modules": "all-linear"}),
            ]
        ),
    ],
    ids=str,
)
def test_it_starts_from_pefts_loss(tmp_path, model_of, kind, settings):
    adapter = save_adapter(tmp_path / "adapter", oracle.load(model_of(kind)), **settings)
    assert_starts_like(tmp_path, adapter, peft.PeftModel.from_pretrained(oracle.load(model_of(kind)), str(adapter)))


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["untied", "tied"])
def test_an_adapter_with_a_grown_vocabulary(tmp_path, model_of, kind):
    def grown():
        model = oracle.load(model_of(kind))
        model.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
        return model

    adapter = save_adapter(tmp_path / "adapter", grown())
    assert_starts_like(tmp_path, adapter, peft.PeftModel.from_pretrained(grown(), str(adapter)))


def test_an_adapter_that_transformers_4_made_for_separate_experts(tmp_path, model_of):
    adapter = save_adapter(tmp_path / "adapter", oracle.load(model_of("qwen3_moe")), target_modules=["q_proj"])
    edit_json(
        adapter / "adapter_config.json", target_modules=["gate_proj", "up_proj", "down_proj"], target_parameters=None
    )
    tensors = {}
    for name, weight in tensors_in(model_of("qwen3_moe")).items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(4, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 4)
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert_starts_like(
        tmp_path, adapter, peft.PeftModel.from_pretrained(oracle.load(model_of("qwen3_moe")), str(adapter))
    )


def test_an_adapter_for_a_wrappers_text_class(tmp_path):
    base = published.save_wrapper(tmp_path / "base", "qwen3_5")
    adapter = save_adapter(tmp_path / "adapter", oracle.load(base))
    final = assert_starts_like(tmp_path, adapter, peft.AutoPeftModelForCausalLM.from_pretrained(str(adapter)))
    assert tensors_in(final).keys() == tensors_in(base).keys()


def test_adapters_on_a_tower_are_merged_into_it(tmp_path):
    base = published.save_wrapper(tmp_path / "base", "gemma3")
    adapter = save_adapter(tmp_path / "adapter", oracle.load(base))
    assert any("vision_tower" in name for name in load_file(adapter / "adapter_model.safetensors"))
    stock = peft.PeftModel.from_pretrained(oracle.load(base), str(adapter))
    final = assert_starts_like(tmp_path, adapter, stock)
    torch.testing.assert_close(oracle.load(final).state_dict(), stock.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"alora_invocation_tokens": [5, 6]}, "Name its base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "Name its base"),
        ({"task_type": "SEQ_CLS"}, "Name its base"),
        ({"init_lora_weights": "lora_ga"}, "merge_and_unload"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"target_modules": ["no_such_layer"]}, "base_model_name_or_path"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_here_is_refused(tmp_path, model_of, capsys, keys, fix):
    adapter = save_adapter(tmp_path / "adapter", oracle.load(model_of("llama")))
    edit_json(adapter / "adapter_config.json", **keys)
    assert fix in Trial(tmp_path, adapter).refusal(capsys)


def test_the_fix_for_another_kind_of_adapter_works(tmp_path, model_of, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)
    stock = peft.get_peft_model(oracle.load(model_of("llama")), config)
    stock.save_pretrained("adapter")
    exec(Trial(tmp_path, "adapter").refusal(capsys).split("`")[1])
    assert_starts_like(tmp_path, "merged", stock)
