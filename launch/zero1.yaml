# accelerate launch --config_file launch/zero1.yaml [--num_processes N] -m distrain RECIPE
# Batch size, clipping and precision are the recipe's.
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 1
