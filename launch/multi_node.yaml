# Several machines without Slurm. They must share output_dir and data.cache_dir. On machine I, counted from 0:
#   accelerate launch --config_file launch/multi_node.yaml --machine_rank I --main_process_ip HOST_0 -m distrain RECIPE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # on all machines together
main_process_port: 29500
rdzv_backend: static
