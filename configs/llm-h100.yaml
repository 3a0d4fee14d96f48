# yaml-language-server: $schema=benchmill.schema.json
# Language models on one H100 of 80 GB. The weights are random, so nothing is downloaded.
device: cuda
defaults:
  task: generation
  model: llama3.1-8b
  precision: bf16
  prompt_len: 512
  output_len: 128
  compile: true
  numa: local
  repeats: 3
  timeout: 3600

benchmarks:
  # What compiling and CUDA graphs gain, at one user.
  eager: {compile: false, cuda_graph: [false, true]}
  # Each user's speed against the total.
  batches: {batch_size: [1, 8, 32, 128]}
  quantized: {precision: [int8, int4], batch_size: [1, 8]}
  # Time to first token. The prefill is never compiled.
  prompts: {prompt_len: [128, 2048, 8192], output_len: 8, compile: false, cuda_graph: false}
  shapes: {model: [llama3.2-1b, qwen2.5-7b, llama2-13b]}
