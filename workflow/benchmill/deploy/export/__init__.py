"""Export a measured target as a package that runs without benchmill."""
