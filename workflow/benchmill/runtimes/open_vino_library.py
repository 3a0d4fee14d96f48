from benchmill.runtimes.openvino.library import import_openvino  # noqa: F401
