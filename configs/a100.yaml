# yaml-language-server: $schema=benchmill.schema.json
# The full matrix for a machine of A100s.
# For a smoke run on any machine: --config device=cpu smoke=true only=resnet50
device: cuda

defaults:
  gpus: all  # For the hardware tests. Each model runs once, on `any` GPU that is free.
  timeout: 3600
  numa: local  # Each GPU's process runs on the CPUs next to it.

x-vision: &vision
  [resnet50, resnet101, resnet152, densenet169, densenet201, vgg11, vgg13, vgg16, vgg19]
x-language: &language [bert-base, bert-large, gpt2-small, gpt2-large, lstm]

x-inference: &inference
  task: inference
  gpus: any
  runtime: [pytorch, onnxruntime, tensorrt]
  precision: [fp16, int8]
  scenario: [online, offline]
  batch_size: 32

x-training: &training
  task: training
  gpus: any
  precision: [fp32, tf32, amp-fp16]

x-pytorch: &pytorch
  task: inference
  gpus: any
  precision: [tf32, fp16]
  scenario: [online, offline]

x-copy: &copy {task: copy, method: [dma, kernel], numa: null}

benchmarks:
  kernel-launch: {task: kernel-launch}

  matmul:
    - {task: matmul, precision: [fp64, fp32, tf32, fp16, bf16, int8], size: 16384, budget: 120}
    - {task: matmul, m: 12288, n: 16000, k: 12288}

  gemm-shapes: {task: gemm-shapes, budget: 120}
  conv-shapes: {task: conv-shapes, budget: 120}
  host-memory: {task: host-memory}

  copy:
    # In turn, since GPUs share PCIe switches; and to the memory of every NUMA node.
    - {<<: *copy, direction: [htod, dtoh], parallel: false, repeats: 3}
    - {<<: *copy, direction: dtod}

  # With one GPU, these three are skipped.
  collective: {task: collective, operation: all-reduce, budget: 120}
  sharded-matmul: {task: sharded-matmul, operation: [all-reduce, all-gather]}
  overlap: {task: overlap, kernel: [matmul, mul]}

  vision:
    <<: *inference
    model: *vision
    # On a GPU, ONNX Runtime only emulates int8, and PyTorch has no int8 convolutions.
    exclude: {runtime: [pytorch, onnxruntime], precision: int8}

  language:
    <<: *inference
    model: *language
    seq_len: 224
    exclude:
      - {runtime: onnxruntime, precision: int8}
      - {model: lstm, precision: int8}  # No runtime has an int8 LSTM.
      # Each would compile for a quarter to half an hour.
      - {model: [bert-large, gpt2-large], runtime: pytorch, precision: int8}

  # TF32, and the batch sizes that SuperBench uses, where the two above lack them.
  pytorch:
    - {<<: *pytorch, model: *vision, precision: tf32}
    - {<<: *pytorch, model: *language, precision: tf32, seq_len: 224}
    - {<<: *pytorch, model: [resnet50, resnet101, resnet152], scenario: offline, batch_size: 192}
    - {<<: *pytorch, model: [gpt2-small, gpt2-large], scenario: offline, batch_size: 8, seq_len: 224}
    - {<<: *pytorch, model: lstm, batch_size: 224, seq_len: 32, input_size: 224, hidden_size: 1000}

  # The batches fit a 40 GB card in fp32.
  train-vision:
    <<: *training
    model: *vision
    batch_size: 64

  train-language:
    <<: *training
    model: *language
    batch_size: 8
    seq_len: 224

  train-together:
    task: training
    model: [resnet50, bert-large]
    precision: amp-fp16
    batch_size: 32
    seq_len: 224
    ranks: all
