"""PBS, LSF, Grid Engine and the like, through Snakemake's cluster-generic executor."""
