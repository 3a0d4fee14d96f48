rule fetch:
    """Download a model on the login node of a cluster, whose other nodes may have no internet."""
    output:
        pipeline.built("fetch", "facts.json"),
    log:
        pipeline.cache / "models/{artifact}/log",
        pipeline.cache / "models/{artifact}/status.json",
    localrule: True
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("fetch"),
    params:
        command=pipeline.command("fetch"),
    message:
        "Fetching {wildcards.artifact}"
    shell:
        "exec {params.command:q}"
