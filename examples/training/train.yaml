models:
  resnet18: {timm: resnet18.a1_in1k}
benchmarks:
  train:
    task: training
    model: resnet18
    image_size: 64
    batch_size: [4, 16, 64]
    budget: 8
