# yaml-language-server: $schema=benchmill.schema.json
# A small language model on a CPU, in a few minutes. It downloads 270 MB.
# To try ONNX Runtime, which needs the extra `genai`: --set benchmarks.precisions.runtime=onnxruntime
device: cpu
interleave: true
models:
  smollm2: {hf: HuggingFaceTB/SmolLM2-135M-Instruct}
defaults:
  task: generation
  model: smollm2
  prompt_len: 32
  output_len: 16
  repeats: 3
  budget: 9
  timeout: 1200

benchmarks:
  precisions: {precision: [fp32, int4]}
  batches: {batch_size: 8}
  prompts: {prompt_len: 256}
