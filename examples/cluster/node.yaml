pass_marks:
  floors:
    - {task: matmul, metric: flops, min: 1, source: the contract}
benchmarks:
  health: {task: health}
  matmul: {task: matmul, size: 1024, gpus: all, budget: 3}
