# yaml-language-server: $schema=benchmill.schema.json
# Data-parallel training of 13 models on 8 GPUs, at SuperBench's sizes, with the input copy timed.
# For a smoke run on any machine: --config device=cpu smoke=true only=resnet50
device: cuda

defaults:
  task: training
  memory_format: contiguous
  fused_optimizer: false
  precision: [tf32, fp16]
  tf32_optional: true
  ranks: 8
  batch_size: 32
  boundary: input
  budget: 60
  timeout: 3600

benchmarks:
  gpt: {model: gpt2-large, batch_size: 8, seq_len: 224}
  bert: {model: [bert-base, bert-large], seq_len: 224}

  lstm:
    model: lstm
    batch_size: 224
    seq_len: 32
    input_size: 224
    hidden_size: 1000
    pin_memory: false

  vision:
    model:
      [resnet50, resnet101, resnet152, densenet169, densenet201, vgg11, vgg13, vgg16, vgg19]
    pin_memory: false
    bn_weight_decay: true
