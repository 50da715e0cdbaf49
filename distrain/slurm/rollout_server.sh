# This node's GPUs serve the samples, and the other nodes train. The server must outlast a signal to save and stop.
: "${MODEL:?Set MODEL to the model.path of the recipe}"
port=${PORT:-8000} server_node=$SLURMD_NODENAME training_nodes=$((SLURM_JOB_NUM_NODES - 1))
serve=(env VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve "$MODEL" --host 0.0.0.0 --port "$port"
    --tensor-parallel-size "$SLURM_NTASKS_PER_NODE" --logprobs-mode processed_logprobs)
# For an adapter:  serve+=(--enable-lora --max-lora-rank 16)
# With SGLang:     serve=(python -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port "$port" --tp 8)
srun --export=ALL --nodes=1 --ntasks=1 --ntasks-per-node=1 --nodelist="$server_node" \
    --cpus-per-task="$SLURM_CPUS_ON_NODE" bash -c 'trap "" USR1; exec "$@"' - "${serve[@]}" &
server=$!
trap 'kill "$server" 2>/dev/null' EXIT
until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/health"; do
    kill -0 "$server" 2>/dev/null || { echo "error: the server has ended; its output is above." >&2; exit 1; }
    sleep 1
done
srun_options+=(--exclude="$server_node" --nodes="$training_nodes" --ntasks=$((training_nodes * SLURM_NTASKS_PER_NODE)))
set -- "$@" "rollout.server=http://$server_node:$port"
