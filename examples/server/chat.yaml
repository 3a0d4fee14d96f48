models:
  smol: {endpoint: "http://127.0.0.1:8080/v1", served_model: smol}
benchmarks:
  chat:
    task: generation
    model: smol
    prompt_len: 48
    output_len: 8
    concurrency: [1, 2, 4]
    repeats: 3
