"""SuperBench's rule files: diagnosis, summaries and baselines. docs/diagnose.md describes them."""
