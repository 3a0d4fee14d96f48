"""What runs a model, with a folder for each runtime. `spec.py` says what such a folder holds."""
