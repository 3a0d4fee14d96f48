"""Choose how to deploy a model, and ship it: `recommend`, `tune`, `export` and `profile`."""
