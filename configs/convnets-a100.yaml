# yaml-language-server: $schema=benchmill.schema.json
# The recipes of NVIDIA's ConvNets for 80 GB A100s, on all GPUs: 100 batches of synthetic images.
# For real images, set data: imagefolder and data_dir under defaults. See docs/convnets.md.
# For a smoke run on any machine: --config device=cpu smoke=true only=resnet50
device: cuda

defaults:
  task: training
  memory_format: contiguous
  ranks: all
  gpu_affinity: socket_unique_contiguous
  mode: train
  epochs: 1
  epoch_batches: 100
  checkpoints: false
  lr_schedule: cosine
  label_smoothing: 0.1
  mixup: 0.2
  timeout: 3600

x-amp: &amp {precision: amp-fp16, memory_format: channels_last, loss_scale: 128}

# The rate is 0.001 for each image of an update.
x-sgd: &sgd
  {optimizer: sgd, momentum: 0.875, nesterov: false, warmup_epochs: 8, weight_decay: 6.103515625e-05}
x-1k: &sgd-1k {<<: *sgd, optimizer_batch_size: 1024, lr: 1.024}
x-2k: &sgd-2k {<<: *sgd, optimizer_batch_size: 2048, lr: 2.048, weight_decay: 3.0517578125e-05}

x-rmsprop: &rmsprop
  {optimizer: rmsprop, rmsprop_eps: 0.01, warmup_epochs: 16, optimizer_batch_size: 4096}
x-b0: &b0
  <<: *rmsprop
  model: [efficientnet-b0, efficientnet-widese-b0, efficientnet-quant-b0]
  lr: 0.08
  weight_decay: 1.0e-05
x-b4: &b4
  <<: *rmsprop
  model: [efficientnet-b4, efficientnet-widese-b4, efficientnet-quant-b4]
  lr: 0.16
  weight_decay: 5.0e-06

benchmarks:
  resnet:
    - {<<: [*sgd-2k, *amp], model: resnet50, batch_size: 256}
    - {<<: *sgd-2k, model: resnet50, precision: tf32, batch_size: 256}
  resnext:
    - {<<: [*sgd-1k, *amp], model: &resnext [resnext101-32x4d, se-resnext101-32x4d], batch_size: 128}
    - {<<: *sgd-1k, model: *resnext, precision: tf32, batch_size: 128}
  b0:
    - {<<: [*b0, *amp], batch_size: 256}
    - {<<: *b0, precision: tf32, batch_size: 256}
  b4:
    - {<<: [*b4, *amp], batch_size: 128}
    - {<<: *b4, precision: tf32, batch_size: 64}
