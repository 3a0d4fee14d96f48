# yaml-language-server: $schema=benchmill.schema.json
# A machine of 80 GB H100s: fp8 and bf16, large batches and CUDA graphs.
# For a smoke run on any machine: --config device=cpu smoke=true only=resnet50
device: cuda

defaults:
  gpus: all  # For the hardware tests. Each model runs once, on `any` GPU that is free.
  timeout: 3600
  numa: local  # Each GPU's process runs on the CPUs next to it.

x-vision: &vision [resnet50, resnet152, densenet201, vit_b_16, convnext_base]
x-language: &language [bert-base, bert-large, gpt2-small, gpt2-large]

x-inference: &inference
  task: inference
  gpus: any
  runtime: [pytorch, onnxruntime, tensorrt]
  precision: [fp16, int8, fp8]
  scenario: [online, offline]
  exclude:
    # PyTorch compiles for minutes, and ONNX Runtime has no 8-bit kernels for a GPU.
    - {runtime: [pytorch, onnxruntime], precision: [int8, fp8]}

x-training: &training
  task: training
  gpus: any
  precision: [tf32, amp-bf16]

benchmarks:
  kernel-launch: {task: kernel-launch}
  matmul: {task: matmul, precision: [fp64, fp32, tf32, fp16, bf16, int8, fp8], size: 16384}
  vector: {task: vector}
  gemm-shapes: {task: gemm-shapes, budget: 120}
  conv-shapes: {task: conv-shapes, budget: 120}
  host-memory: {task: host-memory}

  # In turn, since GPUs share PCIe switches; and to the memory of every NUMA node.
  copy: {task: copy, direction: [htod, dtoh, dtod, peer], parallel: false, numa: null}

  collective:
    task: collective
    operation: [all-reduce, all-gather, reduce-scatter, all-to-all]
    min_bytes: 16K
    step_factor: 4
    budget: 120

  vision: {<<: *inference, model: *vision, batch_size: 256}
  language: {<<: *inference, model: *language, batch_size: 64, seq_len: 512}

  fp8-pytorch:
    task: inference
    gpus: any
    model: bert-large
    precision: [bf16, fp8]
    compile: true
    scenario: offline
    batch_size: 64
    seq_len: 512

  # At batch 1 this GPU waits for the host's launches, which a graph removes.
  graphs:
    task: inference
    gpus: any
    model: [resnet50, vit_b_16]
    runtime: [pytorch, tensorrt]
    precision: fp16
    cuda_graph: [false, true]

  train-vision: {<<: *training, model: *vision, batch_size: 128}
  train-language: {<<: *training, model: *language, batch_size: 8, seq_len: 512}

  train-together:
    task: training
    model: [resnet50, bert-large]
    precision: amp-bf16
    batch_size: 32
    seq_len: 512
    ranks: [1, all]
    gpus: 1
