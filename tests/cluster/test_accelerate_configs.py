import pytest

from distrain.runtime.bundled import bundled

LAUNCHES = {
    "one_gpu": ("NO", None, 1),
    "ddp": ("MULTI_GPU", None, 1),
    "zero1": ("DEEPSPEED", 1, 1),
    "zero2": ("DEEPSPEED", 2, 1),
    "zero3": ("DEEPSPEED", 3, 1),
    "fsdp": ("FSDP", None, 1),
    "multi_node": ("MULTI_GPU", None, 2),
}


@pytest.mark.slow
def test_accelerate_reads_each_file_as_its_name_says():
    from accelerate.commands.config.config_args import load_config_from_file

    configs = {path.stem: load_config_from_file(str(path)) for path in bundled("launch").glob("*.yaml")}
    assert {
        name: (config.distributed_type.value, config.deepspeed_config.get("zero_stage"), config.num_machines)
        for name, config in configs.items()
    } == LAUNCHES
