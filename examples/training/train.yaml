models:
  seg: {factory: "seg.py:build"}
benchmarks:
  train:
    task: training
    model: seg
    loss: "seg.py:dice"
    data: "seg.py:load"
    batch_size: 8
    threads: 1
