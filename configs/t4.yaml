# yaml-language-server: $schema=benchmill.schema.json
# A machine of T4s: mostly inference, in 16 GB, with no TF32 or bf16.
# For a smoke run on any machine: --config device=cpu smoke=true only=resnet50
device: cuda

defaults:
  gpus: all  # For the hardware tests. Each model runs once, on `any` GPU that is free.
  timeout: 3600
  numa: local  # Each GPU's process runs on the CPUs next to it.

x-vision: &vision [resnet50, mobilenet_v3_large, efficientnet-b0, densenet169]
x-language: &language [bert-base, bert-large, gpt2-small]

x-inference: &inference
  task: inference
  gpus: any
  runtime: [pytorch, onnxruntime, tensorrt]
  precision: [fp32, fp16, int8]
  scenario: [online, offline]
  exclude:
    # PyTorch compiles for minutes, and ONNX Runtime only emulates int8 on a GPU.
    - {runtime: [pytorch, onnxruntime], precision: int8}

benchmarks:
  kernel-launch: {task: kernel-launch}
  matmul: {task: matmul, precision: [fp32, fp16, int8], size: 8192}
  vector: {task: vector}
  copy: {task: copy, direction: [htod, dtoh, dtod], parallel: false, numa: null}

  # A T4 is cooled by its server, and slows down when that falls short.
  burn-in: {task: matmul, precision: fp16, size: 8192, duration: 300}

  vision:
    <<: *inference
    model: *vision
    batch_size: 32

  language:
    <<: *inference
    model: *language
    batch_size: 16
    seq_len: 128

  train:
    task: training
    gpus: any
    model: [resnet50, bert-base]
    precision: [fp32, amp-fp16]
    batch_size: 32
    seq_len: 128
