#!/bin/bash
# sbatch [sbatch options] one_node.sbatch RECIPE [key=value ...]
#
# One task for each GPU: keep --ntasks-per-node equal to --gpus-per-node. The recipe is read again at each requeue,
# and its slurm keys are for `distrain submit` only.
#SBATCH --job-name=distrain
#SBATCH --output=%x-%j.log
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
#SBATCH --requeue

set -e
python=(python)  # in a container: (apptainer exec --nv distrain.sif python)
srun_options=()  # with Pyxis: (--container-image=IMAGE --container-mounts="$PWD:$PWD" --container-workdir="$PWD")
# module load cuda
# source .venv/bin/activate

output_dir=$(srun --export=ALL --nodes=1 --ntasks=1 --ntasks-per-node=1 "${srun_options[@]}" \
    "${python[@]}" -m distrain.slurm "$@")
status_file=$output_dir/status.json
slurm_dir=$output_dir/slurm
set +e

# Slurm sends USR1 to this script before the time limit. Passed on, it makes the ranks save and stop.
warned=
trap 'warned=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap : TERM  # scancel and preemption signal the ranks themselves; stay until they have saved

srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${srun_options[@]}" \
    "${python[@]}" -m distrain "$@" &
ranks=$!
while kill -0 "$ranks" 2>/dev/null; do wait "$ranks"; done  # a signal ends a wait early
wait "$ranks"
exit_status=$?

run_says() { sed -n "s/^  \"$1\": \"\{0,1\}\([^\",]*\).*/\1/p" "$status_file" 2>/dev/null; }
read -r job_state preempted_at < <(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=State,PreemptTime)

# Only a job that ran out of time or was preempted is requeued. A failure or a scancel ends it.
[[ $job_state == RUNNING && ( $warned || $preempted_at == [0-9]* ) ]] || exit "$exit_status"
[[ $(run_says status) == finished || $(run_says stopped_by) == train.stop_at_step ]] && exit "$exit_status"

step=$(run_says step)
stops=$slurm_dir/$SLURM_JOB_ID.stops
mkdir -p -- "$slurm_dir"
echo "${step:=0}" >>"$stops"
if (($(grep -cx "$step" <"$stops") > 3)); then
    echo "error: three restarts got no further than step $step. Fix the error above, or ask for more time." >&2
    exit 1
fi
echo "Stopped at step $step; job $SLURM_JOB_ID goes back into the queue."
scontrol requeue "$SLURM_JOB_ID"
