#!/bin/bash
# Runs torchrun on two hosts, which are network namespaces joined by a cable. Call it inside `unshare -rnm`.
set -eu
python=$1
shift
mount -t tmpfs none /run
ip link add cable0 type veth peer name cable1
agents=()
for host in 0 1; do
    ip netns add "host$host"
    ip link set "cable$host" netns "host$host"
    ip -n "host$host" address add "10.0.0.$((host + 1))/24" dev "cable$host"
    ip -n "host$host" link set lo up
    ip -n "host$host" link set "cable$host" up
done
for host in 0 1; do
    GLOO_SOCKET_IFNAME=cable$host ip netns exec "host$host" timeout 120 "$python" -m torch.distributed.run \
        --nnodes 2 --nproc-per-node 1 --max-restarts 3 --local-addr "10.0.0.$((host + 1))" \
        --rdzv-backend c10d --rdzv-endpoint 10.0.0.1:29400 --rdzv-conf "is_host=$((1 - host)),last_call_timeout=1" "$@" &
    agents+=($!)
done
wait "${agents[0]}"
wait "${agents[1]}"
