device: cpu
monitor: false
interleave: true
defaults: {repeats: 2, warmup_steps: 1, steps: 3, threads: 1}
models:
  mlp: {factory: "nets.py:mlp"}
  net: {torchvision: squeezenet1_1}
  lm: {hf: tiny, weights: random}
benchmarks:
  deploy: {task: inference, model: mlp, runtime: onnxruntime, precision: [fp32, int8]}
  vision: {task: inference, model: [net, squeezenet1_1], image_size: 32}
  train: {task: training, model: mlp, batch_size: 4}
  chat: {task: generation, model: lm, prompt_len: 8, output_len: 4}
  matmul: {task: matmul}
  twins:
    - {task: gemm-shapes, shapes: [{m: 8, n: 8, k: 8}], env: {MKL_DYNAMIC: "0"}}
    - {task: gemm-shapes, shapes: [{m: 8, n: 8, k: 8}], env: {MKL_DYNAMIC: "1"}}
