# Each task's defaults in version 0.1.0, whose `params` left out a key that had its default.
# The keys in the first entry belong to every task. A later key is listed if it has replaced
# the behaviour of that version.
all:
  {threads: null, seed: 0}
collective:
  {ranks: all, nodes: 1, pattern: neighbors, gpu_affinity: none, calls_per_step: null,
   operation: all-reduce, precision: fp32, min_bytes: 8, max_bytes: null, step_factor: 2,
   in_place: false, cuda_graph: false}
conv-shapes:
  {calls_per_step: null, cuda_graph: true, shapes: null, precision: null, autotune: true}
copy:
  {calls_per_step: null, direction: htod, method: dma, pinned: true, bidirectional: false,
   size: 268435456, min_bytes: null, thread_blocks: null, block_threads: 512}
device-memory:
  {calls_per_step: null, fill: all, size: null, free_share: 0.9}
disk:
  {folder: null, test: all, size: 4294967296, block_size: null, queue_depth: 64, jobs: null,
   read_percent: 80, ramp_time: 1.0, run_time: 4.0}
gemm-shapes:
  {calls_per_step: null, cuda_graph: true, shapes: null, precision: null}
generation:
  {prompt_len: null, output_len: null, runtime: pytorch, precision: fp32, batch_size: 1,
   compile: false, cuda_graph: false, concurrency: null, request_rate: null, max_ttft: null,
   max_tpot: null, percentile: 99, max_concurrency: 1024, api: chat, ignore_eos: true,
   data_file: null, max_error_rate: 0.01, stall_timeout: 120}
health:
  {when: after, load_time: 5.0, nvlinks: null, adapters: null, ignore: []}
host-memory:
  {calls_per_step: null, test: all, size: null}
inference:
  {batch_size: 32, image_size: null, seq_len: null, memory_format: contiguous, compile: false,
   tf32_optional: false, deterministic: false, pin_memory: true, num_classes: null,
   hidden_size: null, layers: null, heads: null, intermediate_size: null, input_size: null,
   bidirectional: null, runtime: pytorch, precision: fp32, scenario: online, boundary: device,
   device_clock: call, optimization: all, cuda_graph: false, data_dir: null, data_file: null,
   calibration_samples: 32, scored_half: null, quantization: static, calibrator: minmax,
   float_layers: [], max_latency: null, streams: 1}
kernel-launch:
  {calls_per_step: 1, pause: 0.0}
matmul:
  {calls_per_step: null, precision: fp32, size: null, m: null, n: null, k: null, tensor_cores: null,
   fast_accumulation: false, fp8_format: e4m3}
overlap:
  {ranks: all, nodes: 1, pattern: neighbors, gpu_affinity: none, calls_per_step: null,
   kernel: matmul, precision: fp32, m: 640, n: 1880, k: 1024, p: 5000, q: 1400, ratio: 30}
rdma:
  {ranks: 1, nodes: 1, pattern: neighbors, gpu_affinity: none, operation: write, test: bandwidth,
   memory: host, size: null, iterations: 5000, bidirectional: false, adapter: null,
   gpu: null, gid_index: null, command_timeout: 120.0}
sharded-matmul:
  {ranks: all, nodes: 1, pattern: neighbors, gpu_affinity: none, calls_per_step: null,
   operation: all-reduce, precision: fp32, m: 12288, n: 16000, k: 12288}
tcp:
  {ranks: 1, nodes: 1, pattern: neighbors, gpu_affinity: none, port: null, connections: 10,
   connect_timeout: 1.0}
tensor-parallel:
  {ranks: all, nodes: 1, pattern: neighbors, gpu_affinity: none, calls_per_step: null,
   kernel: mlp, operation: all-reduce, activation: none, precision: fp16, layers: 1,
   batch_size: 64, input_size: 1024, hidden_size: 1024, cuda_graph: false}
training:
  {ranks: 1, nodes: 1, pattern: neighbors, gpu_affinity: none, batch_size: 32, image_size: null,
   seq_len: null, memory_format: contiguous, compile: false, tf32_optional: false,
   deterministic: false, pin_memory: true, num_classes: null, hidden_size: null,
   layers: null, heads: null, intermediate_size: null, input_size: null, bidirectional: null,
   precision: fp32, launcher: torchrun, data: synthetic, boundary: device, data_dir: null,
   workers: null, prefetch: 2, interpolation: bilinear, augmentation: none, epochs: null,
   mode: converge, epoch_steps: null, epoch_batches: null, checkpoints: true, optimizer: null,
   lr: 1.0e-05, momentum: 0.9, nesterov: true, weight_decay: null, bn_weight_decay: false,
   rmsprop_alpha: 0.9, rmsprop_eps: 0.001, lr_schedule: constant, warmup_epochs: 0,
   end_lr: 0.0, label_smoothing: 0.0, mixup: 0.0, loss_scale: 65536.0, optimizer_batch_size: null,
   fused_optimizer: false, activation_checkpointing: false, sharding: ddp}
unsupported:
  {}
vector:
  {calls_per_step: null, precision: fp32, size: null}
