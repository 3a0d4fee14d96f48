models:
  smol: {hf: HuggingFaceTB/SmolLM2-135M-Instruct}
  local:
    serve: [transformers, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 127.0.0.1, --port, "{port}",
            --dtype, float32, --continuous-batching, "{batching}", --cb-block-size, "{block}", --cb-num-blocks, "{blocks}"]
    served_model: HuggingFaceTB/SmolLM2-135M-Instruct
    reference: smol
benchmarks:
  chat:
    task: generation
    model: local
    data_file: support.jsonl
    serve_args: [{batching: false, block: null, blocks: null}, {batching: true, block: 32, blocks: 128}]
    steps: 32
