models:
  resnet18: {timm: resnet18.a1_in1k}
benchmarks:
  train:
    task: training
    model: resnet18
    image_size: 64
    batch_size: [2, 8, 32]
    threads: 1
    budget: 15
