#!/bin/sh
# Install benchmill into an image. The Dockerfile and benchmill.def run this.
#
#     install.sh CUDA_MAJOR EXTRAS
set -eu
source=$(dirname "$0")/..

# For torch.compile, `disk`, `rdma` and the data of ray-parity.yaml.
apt-get update
apt-get install --yes --no-install-recommends \
    dataset-fashion-mnist fio g++ ibverbs-providers perftest
rm -rf /var/lib/apt/lists/*

pip install --no-cache-dir --constraint "$source/envs/constraints-cu$1.txt" "$source[$2]"
