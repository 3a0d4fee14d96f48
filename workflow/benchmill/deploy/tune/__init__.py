"""Search for the fastest deployment of one workload, in rounds of ordinary runs."""
