"""Find the code that a saved file would run as it is unpickled, without loading it. No torch.

This refuses a file before any work starts. Loading has its own guard, `weights_only`.
"""

import pickletools
import re
import zipfile
from contextlib import suppress
from typing import IO

_PLAIN_DATA = re.compile(
    r"""torch\ \w+ | torch\._(utils|tensor)\ _rebuild\w+ | torch\.nn\.parameter\ Parameter
    | torch\.storage\ \w+Storage | torch\.serialization\ _get_layout
    | collections\ (OrderedDict|defaultdict|Counter) | argparse\ Namespace
    | types\ SimpleNamespace | pathlib(\._local)?\ PosixPath | _codecs\ encode
    | numpy\ (ndarray|dtype) | numpy\._?core\.multiarray\ (scalar|_reconstruct)
    | (__builtin__|builtins)\ (set|dict|list|bytearray|complex)""",
    re.VERBOSE,
)
# Before PyTorch 1.6, a file was these pickles one after another, and then the tensors.
_LEGACY_PICKLES = 4


def code_in_checkpoint(file: IO[bytes]) -> list[str]:
    """Return what a file of `torch.save` calls, beside what only builds tensors and plain data."""
    names: list[str] = []
    with suppress(ValueError, zipfile.BadZipFile):  # Loading says what is wrong with such a file.
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                for member in (x for x in archive.namelist() if x.endswith("/data.pkl")):
                    names += _globals(archive.open(member))
        else:
            file.seek(0)
            for _ in range(_LEGACY_PICKLES):
                names += _globals(file)
    return sorted({name.replace(" ", ".") for name in names if not _PLAIN_DATA.fullmatch(name)})


def _globals(file: IO[bytes]) -> list[str]:
    operations = pickletools.genops(file)
    return [str(name) for code, name, _ in operations if code.name in ("GLOBAL", "INST")]
