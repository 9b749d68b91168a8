# shellcheck shell=bash
# What tests/gpu and benches/gpu share: a scratch directory, a build of the C rig, and two ranks on one GPU.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
SOFTFABRIC=$(realpath "${SOFTFABRIC:-$root/target/release/softfabric}")
export SOFTFABRIC SOFTFABRIC_FABRIC=gpu-$$ SOFTFABRIC_LOCAL_ONLY=1 NCCL_SOCKET_IFNAME=lo
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 -c 'import torch; assert torch.cuda.is_available(); print(torch.cuda.get_device_name(), torch.__version__)' ||
    { echo "this needs an NVIDIA GPU and PyTorch: pip install torch" >&2 && exit 1; }

# build SOURCE RIG LIBRARY...: leaves the program in $work/program.
build() {
    local rig=$root/crates/cli/tests/c
    cc -std=gnu11 -D_GNU_SOURCE -O2 -pthread -I"$rig" -o "$work/program" "$1" "$rig/runner.c" "$rig/$2" "${@:3}" ||
        { echo "this needs the headers: apt install libibverbs-dev librdmacm-dev" >&2 && exit 1; }
}

# ranks MODE [VARIABLE=VALUE...]: their output goes to $work/0 and $work/1. A host id each makes NCCL use its network.
ranks() {
    local mode=$1 rank pids=() status=0
    shift
    rm -f "$work/meeting"
    for rank in 0 1; do
        env NCCL_HOSTID="host$rank" "$@" timeout 60 "$SOFTFABRIC" run -- \
            python3 "$root/tests/collectives.py" "$rank" "$mode" "$work/meeting" >"$work/$rank" 2>&1 &
        pids+=($!)
    done
    for rank in 0 1; do wait "${pids[rank]}" || status=1; done
    return $status
}
