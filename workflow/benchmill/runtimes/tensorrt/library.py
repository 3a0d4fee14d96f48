"""Load TensorRT, and turn its ways of failing (None, False, a log line) into errors."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from benchmill.results.status import TargetError

T = TypeVar("T")


def import_tensorrt() -> Any:
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise TargetError(
            f"TensorRT cannot be imported ({error}); install benchmill's `tensorrt-cu13` extra"
        ) from error
    if int(tensorrt.__version__.split(".")[0]) < 10:
        raise TargetError(f"TensorRT {tensorrt.__version__} is too old; 10 or 11 is needed")
    return tensorrt


class Library:
    """Must outlive every use of TensorRT in the process, which `load_library` sees to."""

    def __init__(self) -> None:
        self.trt = trt = import_tensorrt()
        self._errors: list[str] = []
        errors = self._errors

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.WARNING):
                    print(f"TensorRT: {message}", file=sys.stderr)
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()
        trt.init_libnvinfer_plugins(self.logger, "")

    def start(self, kind: Callable[[Any], T]) -> T:
        """Make a Builder or a Runtime."""
        try:
            return kind(self.logger)
        except TypeError as error:  # How the bindings report the library's null pointer.
            raise self.failure("start, most often because the driver is too old for it") from error

    def new_network(self) -> tuple[Any, Any, Any]:
        """Return a builder, its strongly typed network, and the ONNX parser that fills that."""
        trt = self.trt
        builder = self.start(trt.Builder)
        # Never the flag's number: it differs between the two versions.
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self.need(builder.create_network(flags), "create a network")
        return builder, network, trt.OnnxParser(network, self.logger)

    def need(self, result: T | None, doing: str) -> T:
        if result is None or result is False:
            raise self.failure(doing)
        self._errors.clear()  # What it got over is not the cause of a later failure.
        return result

    def failure(self, doing: str, cause: str = "") -> TargetError:
        cause = cause or "; ".join(self._errors[-3:]) or "it logged no cause"
        self._errors.clear()
        return TargetError(f"TensorRT could not {doing}: {cause}")


def load_library() -> Library:
    """Always the same one: TensorRT keeps a bare pointer to the first logger it is given."""
    return _library_of(import_tensorrt())


@cache
def _library_of(_module: Any) -> Library:
    return Library()
