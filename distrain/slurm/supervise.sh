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
