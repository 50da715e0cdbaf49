# accelerate launch --config_file launch/fsdp.yaml [--num_processes N] -m distrain RECIPE
# What is sharded, and in which precision, follows from the recipe.
distributed_type: FSDP
num_processes: 8
fsdp_config:
  fsdp_version: 2
