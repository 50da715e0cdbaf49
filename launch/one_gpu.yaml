# accelerate launch --config_file launch/one_gpu.yaml -m distrain RECIPE
distributed_type: "NO"
num_processes: 1
