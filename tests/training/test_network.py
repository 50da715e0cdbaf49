"""A step takes at least its traffic between nodes, and `auto` chooses its groups by that."""

import json
from dataclasses import replace

import pytest

from benchmarks.shapes import SHAPES
from distrain import load_recipe
from distrain.cli import main
from distrain.commands.plan import machine_for
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.engines.layout import Layout
from distrain.planner import peak_memory
from distrain.planner.auto_layout import choose_layout
from distrain.planner.step_time import step_time
from distrain.planner.traffic import traffic
from distrain.runtime.gpus import known_gpu
from distrain.training.setup.planning import workload_of
from tests.support import fake

pytestmark = pytest.mark.slow


def recipe_for(folder, config, rows):
    (folder / "config.json").write_text(json.dumps(config))
    train = {"global_batch_size": rows, "steps": 3600}
    return {"model": {"path": str(folder)}, "data": {"train": "-", "max_length": 4096}, "train": train}


def on_h100s(keys, ranks, kernels=expected_kernels):
    recipe = load_recipe(keys)
    job = assumed_job(recipe, machine_for(recipe, ranks, card=known_gpu("H100")))
    return workload_of(job, kernels(job)), job.machine


@pytest.fixture(scope="module")
def deepseek_v3(tmp_path_factory):
    """The defaults of its config class are the published model's."""
    keys = recipe_for(tmp_path_factory.mktemp("deepseek"), {"model_type": "deepseek_v3"}, 1024)
    return on_h100s(keys, 256, lambda _: fake.gpu_kernels(has_experts=True))


def test_auto_spreads_the_experts_over_nodes_only_where_the_network_bounds_a_step(deepseek_v3):
    work, machine = deepseek_v3
    within_nodes = replace(work, recipe=load_recipe(work.recipe, ["layout.expert_parallel=8"]))
    bound = step_time(work, choose_layout(within_nodes, machine), machine)
    assert bound.is_network_bound and (bound.seconds, bound.compute) == pytest.approx((52, 20), rel=0.05)
    chosen = choose_layout(work, machine)
    assert chosen.expert_parallel > 8 and peak_memory.fits(work, chosen, machine)
    assert step_time(work, chosen, machine).seconds <= bound.compute
    assert choose_layout(work, replace(machine, link=10 * machine.link)).expert_parallel == 8


def test_qlora_on_a_very_large_moe_divides_the_experts_and_need_gather_none(tmp_path):
    keys = recipe_for(tmp_path, {"model_type": "deepseek_v3"}, 64)
    keys["model"] |= {"lora": {"rank": 16}, "quantize": "nf4"}
    work, machine = on_h100s(keys, 16, lambda _: fake.gpu_kernels(has_experts=True))
    chosen = choose_layout(work, machine)
    assert chosen.expert_parallel == 8 and peak_memory.fits(work, chosen, machine)
    without_tokens = replace(work, mean_row=1e-6)
    sent = [traffic(without_tokens, replace(chosen, expert_parallel=size), machine).sent for size in (None, 16)]
    experts = 58 * 256 * 3 * 7168 * 2048 * 0.516
    assert sent[0] - sent[1] == pytest.approx(2 * experts * 15 / 16, rel=1e-3)


def test_the_bytes_between_nodes_are_those_counted_by_hand(deepseek_v3):
    work, machine = deepseek_v3
    weights, experts, tokens = work.stats.all.count, 58 * 256 * 3 * 7168 * 2048, 16384
    fsdp = Layout("fsdp", micro_tokens=tokens)
    dispatched = 4 * 58 * tokens * 8 * 7168 * 2
    expected = {  # a byte enters a node once, over its 8 links
        Layout("ddp"): 2 * 4 * weights * 31 / 32 / 8,
        fsdp: 8 * weights * 31 / 32 / 8,
        replace(fsdp, micro_tokens=1): 4 * 8 * weights * 31 / 32 / 8,  # a micro-batch for each row
        replace(fsdp, micro_tokens=1, shard_ranks=8): 2 * 4 * weights / 8 * 31 / 32,
        replace(fsdp, expert_parallel=256): (8 * (weights - experts) / 8 + dispatched) * 31 / 32,
    }
    assert {one: traffic(work, one, machine).between_nodes for one in expected} == pytest.approx(expected)
    assert not any(traffic(work, one, replace(machine, ranks_per_node=256)).between_nodes for one in expected)


def test_plan_says_when_the_network_bounds_a_run_and_auto_then_shards_within_fewer_nodes(tmp_path, capsys):
    file = tmp_path / "recipe.json"
    file.write_text(json.dumps(recipe_for(tmp_path, SHAPES["Qwen3-8B"] | {"num_hidden_layers": 28}, 512)))

    def plan(*flags):
        capsys.readouterr()
        assert main(["plan", str(file), "--gpu", "A100-40", "--ranks", "64", "--row-tokens", "4096", *flags]) == 0
        return capsys.readouterr().out

    usual, slow = json.loads(plan("--json")), json.loads(plan("--json", "--link", "1"))
    assert not usual["network_bound"] and usual["hours"] == pytest.approx(usual["compute_seconds"])
    assert slow["hours"] == pytest.approx(slow["network_seconds"]) and slow["network_seconds"] > slow["compute_seconds"]
    assert "the network bounds" in slow["notes"][0] and not usual["notes"]
    assert slow["layout"]["shard_ranks"] == 8 < (usual["layout"]["shard_ranks"] or 64)
    assert main(["plan", str(file), "--link", "0"]) == 2
