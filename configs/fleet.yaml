# yaml-language-server: $schema=benchmill.schema.json
# Accept a cluster: each node's health, GPUs, memory and disk, and the network between the nodes.
#   benchmill run fleet --profile profiles/slurm
#   benchmill fleet results/fleet
# It needs fio and perftest. For a smoke run on any machine: --config device=cpu smoke=true
device: cuda
fleet: all

# Set the number of GPUs. The built-in floors follow each node's GPUs, PCIe links and adapters.
pass_marks:
  gpus: 8

defaults:
  gpus: all
  timeout: 1800

benchmarks:
  health: {task: health, when: [before, after], timeout: 300}

  matmul:
    task: matmul
    precision: [fp64, fp32, tf32, fp16, bf16, int8, fp8]
    size: 8192

  vector: {task: vector}
  device-memory: {task: device-memory}
  host-memory: {task: host-memory}

  # In turn, since GPUs share PCIe switches.
  copy-host: {task: copy, direction: [htod, dtoh], parallel: false}
  copy-between: {task: copy, direction: peer}

  # Name a folder on each node's own fast disk.
  disk: {task: disk, folder: /var/tmp}

  within-node: &all-reduce {task: collective, min_bytes: 8M, max_bytes: 8G, step_factor: 32}

  tcp: {task: tcp, pattern: all-nodes}
  # With a perftest that was built with CUDA, which Debian's is not, add `memory: [host, gpu]`.
  rdma-loopback: {task: rdma}
  rdma-pairs: {task: rdma, pattern: spread}

  # On two nodes, NCCL's other algorithms would hide a slow network behind NVLink.
  near-pairs: {<<: *all-reduce, nodes: 2, env: {NCCL_ALGO: Ring}}
  far-pairs: {<<: *all-reduce, pattern: spread, env: {NCCL_ALGO: Ring}}
  all-nodes: {<<: *all-reduce, pattern: all-nodes}

  # All GPUs at full power at once, in one unbroken process, with every result compared.
  burn-in:
    task: matmul
    precision: fp16
    size: 8192
    duration: 900
    repeats: 1
