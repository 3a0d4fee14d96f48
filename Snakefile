# benchmill: one config becomes exports, measurements and a report.
#
#     snakemake --cores 8 --configfile configs/a100.yaml
#
# With no config, this runs configs/demo.yaml.

from benchmill.pipeline.snakefile import open_pipeline

pipeline = open_pipeline(workflow)


wildcard_constraints:
    allocation="[^/]+",
    artifact="[^/]+",
    table="[^/]+",
    target="[^/]+",
    key="[0-9a-f]+",


# Each target's CSV is listed too, or a deleted one would not be missed.
rule all:
    default_target: True
    input:
        pipeline.fresh,
        pipeline.results,
        pipeline.gathered,
        pipeline.state.reports,
    message:
        "All targets are measured"


include: "rules/fetch.smk"
include: "rules/export.smk"
include: "rules/quantize.smk"
include: "rules/engine.smk"
include: "rules/measure.smk"
include: "rules/aggregate.smk"
include: "rules/report.smk"


onstart:
    pipeline.start()


onsuccess:
    pipeline.finish()


onerror:
    pipeline.finish()
