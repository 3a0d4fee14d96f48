"""Turn targets into jobs, and estimate what they cost."""
