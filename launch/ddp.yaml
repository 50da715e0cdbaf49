# accelerate launch --config_file launch/ddp.yaml [--num_processes N] -m distrain RECIPE
# One rank per GPU. The engine is the recipe's: on auto, DDP wherever the model fits.
distributed_type: MULTI_GPU
num_processes: 8
