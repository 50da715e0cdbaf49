#!/bin/bash
# sbatch [sbatch options] rollout_server.sbatch RECIPE [key=value ...]
#
# One task for each GPU: keep --ntasks-per-node equal to --gpus-per-node. The recipe is read again at each requeue,
# and its slurm keys are for `distrain submit` only.
#SBATCH --job-name=distrain
#SBATCH --output=%x-%j.log
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
#SBATCH --requeue

set -e
# Submitted from within another allocation, the job inherits that one's binding and memory, which srun would refuse.
[[ ${SLURM_STEP_ID-} ]] && unset "${!SLURM_CPU_BIND@}" "${!SLURM_STEP@}"
memory=("${!SLURM_MEM_PER_@}")
((${#memory[@]} < 2)) || unset "${memory[@]}"

python=(python)  # in a container: (apptainer exec --nv distrain.sif python)
srun_options=()  # with Pyxis: (--container-image=IMAGE --container-mounts="$PWD:$PWD" --container-workdir="$PWD")
# module load cuda
# source .venv/bin/activate

output_dir=$(srun --export=ALL --nodes=1 --ntasks=1 --ntasks-per-node=1 "${srun_options[@]}" \
    "${python[@]}" -m distrain.slurm "$@")
status_file=$output_dir/status.json
slurm_dir=$output_dir/slurm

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
set +e

job=$SLURM_JOB_ID
[[ ${SLURM_ARRAY_JOB_ID-} == "$job" ]] && job+=_$SLURM_ARRAY_TASK_ID  # one task of an array has the whole array's id

with_retries() {  # a busy controller lets calls time out
    for pause in 2 4 8 16; do
        timeout 30 "$@" && return
        sleep "$pause"
    done
    timeout 30 "$@"
}
fail() { echo "error: $*" >&2; exit 1; }

# Slurm sends USR1 to this script before the time limit. Passed on, it makes the ranks save and stop.
warned=
trap 'warned=yes; with_retries scancel --signal=USR1 "$job"' USR1
trap : TERM  # scancel and preemption signal the ranks themselves; stay until they have saved

srun --export=ALL --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "${srun_options[@]}" "${python[@]}" -m distrain "$@" &
ranks=$!
while kill -0 "$ranks" 2>/dev/null; do wait "$ranks"; done  # a signal ends a wait early
wait "$ranks"
exit_status=$?

run_says() { sed -n "s/^  \"$1\": \"\{0,1\}\([^\",]*\).*/\1/p" "$status_file" 2>/dev/null; }
[[ $(run_says status) == finished || $(run_says stopped_by) == train.stop_at_step ]] && exit "$exit_status"

# Only a job that ran out of time or was preempted is requeued. A failure or a scancel ends it.
not_requeued="failed 5 times, so this unfinished run is NOT requeued. Submit it again to resume."
state=$(with_retries squeue --noheader --jobs="$job" --Format=State,PreemptTime) || fail "squeue $not_requeued"
read -r job_state preempted_at <<<"$state"
[[ $job_state == RUNNING && ( $warned || $preempted_at == [0-9]* ) ]] || exit "$exit_status"

step=$(run_says step)
stops=$slurm_dir/$SLURM_JOB_ID.stops
mkdir -p -- "$slurm_dir"
echo "${step:=0}" >>"$stops"
if (($(grep -cx "$step" <"$stops") > 3)); then
    fail "three restarts got no further than step $step. Fix the error above, or ask for more time."
fi
echo "Stopped at step $step; job $job goes back into the queue."
trap 'exit 0' TERM  # the requeue ends this script, at times before scontrol has returned
with_retries scontrol requeue "$job" || fail "scontrol requeue $not_requeued"
