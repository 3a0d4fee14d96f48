"""`--sdm apptainer`: run every job, probe and rank in an image."""
