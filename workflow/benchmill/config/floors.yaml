# The built-in floors, for the targets of configs/fleet.yaml. docs/accept.md explains them.
x-matmul: &matmul {task: matmul, metric: flops, at_least: {size: 8192}}
x-short: &short
  <<: *matmul
  source: 75% of a short run of torch, in zzc0721/torch-performance-test-data
x-sustained: &sustained
  <<: *matmul
  source: 75% of the sustained rate in stas00/ml-engineering
x-half: &half
  <<: *matmul
  source: an estimate, half of NVIDIA's dense peak
x-quarter: &quarter
  <<: *matmul
  source: an estimate, a quarter of NVIDIA's dense peak
x-azure: &azure
  source: 90% of the limit in Azure/azurehpc-health-checks
x-copy: &copy {<<: *azure, task: copy, metric: bandwidth, at_least: {bytes: 64M}}
# Azure has its A100s on PCIe Gen4 x16, and its H100s on Gen5 x16.
x-gen4: &gen4 {<<: *copy, min: 18.9, scales_with: {pcie: 31.5}}
x-gen5: &gen5 {<<: *copy, min: 43, scales_with: {pcie: 63}}
x-port: &port
  task: rdma
  metric: bandwidth
  when: {memory: host, operation: write}
  at_least: {nodes: 2, bytes: 8M}
  source: 75% of the limit in Azure/azurehpc-health-checks
x-network: &network
  task: collective
  metric: busbw
  when: {operation: all-reduce, all_gpus: true}
  at_least: {nodes: 2, bytes: 4G}
  source: 60% of the rate for eight adapters that NVIDIA gives in the issues of nccl-tests
x-bus: &bus
  <<: *azure
  task: collective
  metric: busbw
  when: &eight {operation: all-reduce, nodes: 1, ranks: 8}
  at_least: {bytes: 4G}
x-one-way: &one-way {method: dma, pinned: true, bidirectional: false}
x-a100: &a100 [A100 40 SXM, A100 80 SXM]
x-a100-pcie: &a100-pcie [A100 40 PCIe, A100 80 PCIe]
x-hopper: &hopper [H100 SXM, H200 SXM]
x-since-hopper: &since-hopper [H100 SXM, H200 SXM, B200]

pass_marks:
  floors:
    - {<<: *half, gpu: *a100, when: {precision: fp64}, min: 9.7}
    - {<<: *short, gpu: *a100, when: {precision: fp32}, min: 13.5}
    - {<<: *half, gpu: *a100, when: {precision: tf32}, min: 78}
    - {<<: *short, gpu: *a100, when: {precision: fp16}, min: 185}
    - {<<: *short, gpu: *a100, when: {precision: bf16}, min: 184}
    - {<<: *quarter, gpu: *a100, when: {precision: int8}, min: 156}
    - {<<: *gen4, gpu: *a100, when: {<<: *one-way, direction: htod}}
    - {<<: *gen4, gpu: *a100, when: {<<: *one-way, direction: dtoh}}
    # A board of four A100s has no NVSwitch, and a third of this bandwidth to each peer.
    - {<<: *copy, gpu: *a100, when: {<<: *one-way, direction: peer, gpus: 8}, min: 211}
    - {<<: *bus, gpu: *a100, min: 205}
    - {<<: *port, gpu: *a100, min: 16, scales_with: {port: 25}}
    - {<<: *network, gpu: *a100, min: 115, scales_with: {fabric: 200}}

    - {<<: *half, gpu: *a100-pcie, when: {precision: fp64}, min: 9.7}
    - {<<: *short, gpu: *a100-pcie, when: {precision: fp32}, min: 13.1}
    - {<<: *short, gpu: *a100-pcie, when: {precision: tf32}, min: 72}
    - {<<: *short, gpu: *a100-pcie, when: {precision: fp16}, min: 148}
    - {<<: *short, gpu: *a100-pcie, when: {precision: bf16}, min: 161}
    - {<<: *quarter, gpu: *a100-pcie, when: {precision: int8}, min: 156}

    - {<<: *half, gpu: *hopper, when: {precision: fp64}, min: 33}
    - {<<: *short, gpu: *hopper, when: {precision: fp32}, min: 38}
    - {<<: *short, gpu: *hopper, when: {precision: tf32}, min: 279}
    - {<<: *short, gpu: *hopper, when: {precision: fp16}, min: 552}
    - {<<: *sustained, gpu: *hopper, when: {precision: bf16}, min: 566}
    - {<<: *sustained, gpu: *hopper, when: {precision: fp8}, min: 1015}
    - {<<: *quarter, gpu: *hopper, when: {precision: int8}, min: 494}
    - {<<: *gen5, gpu: *since-hopper, when: {<<: *one-way, direction: htod}}
    - {<<: *gen5, gpu: *since-hopper, when: {<<: *one-way, direction: dtoh}}
    - {<<: *copy, gpu: *hopper, when: {<<: *one-way, direction: peer, gpus: 8}, min: 301}
    - {<<: *bus, gpu: H100 SXM, when: {<<: *eight, nvls: true}, min: 414}
    - {<<: *bus, gpu: H200 SXM, when: {<<: *eight, nvls: true}, min: 387}
    - <<: *bus
      gpu: *hopper
      min: 330
      source: 90% of the rate without NVLink SHARP that NVIDIA gives in the issues of nccl
    - {<<: *port, gpu: *since-hopper, min: 33, scales_with: {port: 50}}
    - {<<: *network, gpu: *since-hopper, min: 220, scales_with: {fabric: 400}}

    - {<<: *half, gpu: H100 PCIe, when: {precision: fp64}, min: 25}
    - {<<: *short, gpu: H100 PCIe, when: {precision: fp32}, min: 27}
    - {<<: *short, gpu: H100 PCIe, when: {precision: tf32}, min: 180}
    - {<<: *short, gpu: H100 PCIe, when: {precision: fp16}, min: 327}
    - {<<: *short, gpu: H100 PCIe, when: {precision: bf16}, min: 369}
    - {<<: *quarter, gpu: H100 PCIe, when: {precision: fp8}, min: 378}
    - {<<: *quarter, gpu: H100 PCIe, when: {precision: int8}, min: 378}

    - {<<: *short, gpu: NVIDIA B200, when: {precision: fp32}, min: 49}
    - {<<: *sustained, gpu: NVIDIA B200, when: {precision: bf16}, min: 1079}
    - {<<: *sustained, gpu: NVIDIA B200, when: {precision: fp8}, min: 2091}
