from benchmill.spec.jobs import EngineJob


rule engine:
    """Build a TensorRT engine. The builder times its kernels, so it has its GPU to itself."""
    input:
        graph=pipeline.input("engine", made_by=["export", "quantize"]),
    output:
        pipeline.built("engine", *EngineJob.products),
    log:
        pipeline.cache / "engines/{artifact}/log",
        pipeline.cache / "engines/{artifact}/status.json",
    priority: pipeline.priority("engine")
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("engine"),
    params:
        command=pipeline.command("engine"),
    message:
        "Building the engine {wildcards.artifact}"
    shell:
        "exec {params.command:q}"
