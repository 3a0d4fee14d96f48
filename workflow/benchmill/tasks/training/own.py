"""The user's own functions, and errors that name the user's file and line."""

import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmill.models.from_factory import load_function
from benchmill.models.inputs import Named
from benchmill.models.tracing import is_users
from benchmill.results.status import TargetError
from benchmill.spec.values import FunctionPath

# A reason is cut off at its end, and must keep the line that follows the message.
_MAX_MESSAGE = 250


class OwnFunction:
    def __init__(self, key: str, path: FunctionPath) -> None:
        with naming_lines():
            self.call = load_function(path.file, path.function)
        code = getattr(inspect.unwrap(self.call), "__code__", None)
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else path.file
        self.name = f"the {key} function {path.function} ({place})"

    @contextmanager
    def blamed(self, how: str = "failed") -> Iterator[None]:
        try:
            yield
        except (TargetError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise TargetError(f"{self.name} {how}: {described(error)}") from error


@contextmanager
def naming_lines() -> Iterator[None]:
    """Add its file and line to an error that has passed through the user's code."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TargetError | torch.OutOfMemoryError) or not users_line(error):
            raise
        raise TargetError(described(error)) from error


def described(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if "in DataLoader worker process" in text:
        text = text.strip().rpartition("\n")[2]
    line = users_line(error)
    return text[:_MAX_MESSAGE] + (f" (at {line})" if line else "")


def users_line(error: BaseException) -> str:
    """Return the innermost line. It is read from text, since a loader's worker sends only that."""
    text = "".join(traceback.format_exception(error, chain=False))
    frames = re.findall(r'File "(.+)", line (\d+)', text)
    return next((f"{file}:{line}" for file, line in reversed(frames) if is_users(file)), "")


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the model as its user knows it, without our wrapper that takes flat tensors."""
    return next(module.children()) if isinstance(module, Named) else module
