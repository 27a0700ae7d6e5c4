#!/bin/bash
#SBATCH --job-name=slimerl --ntasks-per-node=1 --exclusive --requeue --open-mode=append
#SBATCH --signal=B:USR1@900
# Starts Ray on the job's nodes and runs slimerl there. Near the time limit it saves and requeues itself.
#   OUT=/shared/run sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 scripts/slurm.sh train [flags]
set -euo pipefail
: "${OUT:?set OUT to a folder that all nodes share}" "${1:?give train or train-async, and then its flags}"
PYTHON=$(command -v "${PYTHON:-python}") || { echo "error: set PYTHON to slimerl's interpreter" >&2; exit 2; }
OUT=$(realpath --canonicalize-missing "$OUT")

listed=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
head=${HEAD_ADDRESS:-$("$PYTHON" -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$listed")}
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$("$PYTHON" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=$head:$port RAY_worker_niceness=0

# Slurm ends these steps with the job.
on_nodes=(srun --export=ALL --overlap --ntasks-per-node=1 --cpu-bind=none)
ray_start=("$PYTHON" -m ray.scripts.scripts start --block --disable-usage-stats)
wait_for_nodes() {
  timeout 300 "$PYTHON" - "$1" <<'END' || { echo "error: Ray did not start on $1 nodes" >&2; exit 1; }
import sys, time, ray
ray.init(logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
END
}
"${on_nodes[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" env --unset=RAY_ADDRESS \
  "${ray_start[@]}" --head --node-ip-address="$head" --port=$port --include-dashboard=false >/dev/null &
wait_for_nodes 1
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  "${on_nodes[@]}" --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \
    "${ray_start[@]}" --address="$RAY_ADDRESS" >/dev/null &
  wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi

saved() { cat "$OUT/checkpoints/latest_checkpointed_iteration.txt" 2>/dev/null || true; }
before=$(saved) out_of_time=
"$PYTHON" -m slimerl "$1" --run-dir "$OUT" --load "$OUT/checkpoints" --save "$OUT/checkpoints" "${@:2}" &
driver=$!
trap 'out_of_time=1; kill -TERM $driver' USR1
trap 'kill -TERM $driver' TERM
until wait $driver && status=0 || status=$?; ! kill -0 $driver 2>/dev/null; do :; done  # a signal ends a wait

if [[ $out_of_time && $status != 0 ]]; then
  if [[ $(saved) == "$before" ]]; then  # or it would come back for ever
    echo "error: not requeued, since nothing new was saved in $OUT/checkpoints; raise --time" >&2
  else
    echo "requeuing, to resume after rollout $(saved)"
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
