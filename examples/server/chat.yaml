models:
  smol: {endpoint: "http://127.0.0.1:8080/v1", served_model: smol}
benchmarks:
  chat:
    task: generation
    model: smol
    prompt_len: 64
    output_len: 16
    concurrency: [1, 2, 4]
    repeats: 3
