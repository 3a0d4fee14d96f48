models:
  embedder:
    factory: embedder.py:build
    tokenizer: sentence-transformers/all-MiniLM-L6-v2
benchmarks:
  embed:
    task: inference
    model: embedder
    runtime: [pytorch, onnxruntime]
    precision: [fp32, int8]
    exclude: [{runtime: pytorch, precision: int8}]
    threads: 1
    budget: 8
