from benchmill.spec.jobs import QuantizeJob


rule quantize:
    """Quantize a graph to int8, for ONNX Runtime on a CPU or for a GPU."""
    input:
        download=pipeline.input("quantize", made_by=["fetch"]),
        graph=pipeline.input("quantize", made_by=["export"]),
    output:
        pipeline.built("quantize", *QuantizeJob.products),
    log:
        pipeline.cache / "int8/{artifact}/log",
        pipeline.cache / "int8/{artifact}/status.json",
    priority: 1
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("quantize"),
    params:
        command=pipeline.command("quantize"),
    message:
        "Quantizing {wildcards.artifact}"
    shell:
        "exec {params.command:q}"
