from benchmill.runtimes.tensorrt.build import build_engine  # noqa: F401
