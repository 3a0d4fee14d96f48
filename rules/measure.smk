rule measure:
    """Measure one target, with nothing else running. Its runtime decides which inputs it has."""
    input:
        download=pipeline.input("measure", made_by=["fetch"]),
        graph=pipeline.input("measure", made_by=["export", "quantize"]),
        engines=pipeline.input("measure", made_by=["engine"]),
        fresh=pipeline.fresh,
    output:
        pipeline.run / "targets/{target}/{key}/result.csv",
    log:
        pipeline.run / "targets/{target}/{key}/log",
        pipeline.run / "targets/{target}/{key}/status.json",
    priority: pipeline.priority("measure")
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("measure"),
    params:
        command=pipeline.command("measure"),
    message:
        "Measuring {wildcards.target}"
    shell:
        "exec {params.command:q}"


rule measure_group:
    """Measure the targets of one workload: in turns with `interleave`, and on one GPU with `any`."""
    input:
        download=pipeline.input("measure_group", made_by=["fetch"]),
        graph=pipeline.input("measure_group", made_by=["export", "quantize"]),
        engines=pipeline.input("measure_group", made_by=["engine"]),
    output:
        touch(pipeline.state.queue / "groups/{target}/done"),
    log:
        pipeline.state.folder / "groups/{target}.log",
    priority: pipeline.priority("measure_group")
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("measure_group"),
    params:
        command=pipeline.command("measure_group"),
        message=pipeline.group_message,
    message:
        "{params.message}"
    shell:
        "exec {params.command:q} >{log:q}"


rule measure_nodes:
    """In a fleet, measure the targets of one node, or of one group, in a single Slurm job."""
    input:
        download=pipeline.input("measure_nodes", made_by=["fetch"]),
        graph=pipeline.input("measure_nodes", made_by=["export", "quantize"]),
        engines=pipeline.input("measure_nodes", made_by=["engine"]),
    output:
        touch(pipeline.state.queue / "nodes/{allocation}/done"),
    log:
        pipeline.state.folder / "nodes/{allocation}.log",
    priority: pipeline.priority("measure_nodes")
    conda:
        pipeline.conda
    resources:
        **pipeline.resources("measure_nodes"),
    params:
        command=pipeline.command("measure_nodes"),
    message:
        "Measuring on {wildcards.allocation}"
    shell:
        "exec {params.command:q} 2>{log:q}"


rule fresh:
    """With fresh=true every target depends on this new file, and so is measured again."""
    output:
        touch(pipeline.state.fresh),
    log:
        pipeline.state.folder / "fresh.log",
    localrule: True
    resources:
        **pipeline.resources("fresh"),
    message:
        "Measuring everything again"
