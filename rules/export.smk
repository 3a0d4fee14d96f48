from benchmill.spec.jobs import ExportJob


rule export:
    """Export a model to ONNX, with a dynamic batch."""
    input:
        download=pipeline.input("export", made_by=["fetch"]),
    output:
        pipeline.built("export", *ExportJob.products),
    log:
        pipeline.cache / "onnx/{artifact}/log",
        pipeline.cache / "onnx/{artifact}/status.json",
    priority: 2
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("export"),
    params:
        command=pipeline.command("export"),
    message:
        "Exporting {wildcards.artifact}"
    shell:
        "exec {params.command:q}"
