# yaml-language-server: $schema=benchmill.schema.json
# Llama 3.1 8B's shape on eight H100s with FSDP, at 8,192 tokens as in torchtitan's runs.
# For a smoke run on any machine: --config device=cpu smoke=true
device: cuda

defaults:
  task: training
  model: llama3.1-8b
  seq_len: 8192
  batch_size: 1
  ranks: 8
  sharding: fsdp
  activation_checkpointing: true
  precision: amp-bf16
  repeats: 3
  warmup_steps: 5
  steps: 20
  timeout: 3600

benchmarks:
  eager: {compile: false}
  compiled: {compile: true, precision: [amp-bf16, fp8]}
  lora: {lora_rank: 16}
