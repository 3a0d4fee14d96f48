from benchmill.runtimes.pytorch.int8 import static_pair  # noqa: F401
