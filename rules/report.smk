rule write_report:
    """Write report.html and report.md."""
    input:
        results=pipeline.run / "results.csv",
        details=pipeline.run / "run.json",
    output:
        [report(page, category="benchmill") for page in pipeline.state.reports],
    log:
        pipeline.state.folder / "report.log",
    localrule: True
    resources:
        **pipeline.resources("report"),
    message:
        "Writing the report"
    run:
        pipeline.write_report(log[0])
