models:
  net: {factory: net.py:build}
benchmarks:
  speed: {task: inference, model: net, threads: 1}
