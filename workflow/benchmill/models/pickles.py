"""Find the code that a saved file would run as it is unpickled, without loading it. No torch.

This refuses a file before any work starts. Loading has its own guard, `weights_only`.
"""

import pickletools
import re
import zipfile
from contextlib import suppress
from typing import IO

PLAIN_DATA = (
    *("argparse.Namespace", "types.SimpleNamespace", "collections.defaultdict"),
    *("builtins.dict", "builtins.list", "pathlib.PosixPath", "pathlib._local.PosixPath"),
    *("numpy.ndarray", "numpy.dtype"),
    *(f"numpy.{x}.multiarray.{y}" for x in ("core", "_core") for y in ("scalar", "_reconstruct")),
)
"""What checkpoints hold beside the weights. It only builds data, and `weights_only` lacks it."""
_KNOWN_TO_TORCH = re.compile(
    r"""torch\.(\w+ | _(utils|tensor)\._rebuild\w+ | nn\.parameter\.Parameter | storage\.\w+Storage
    | serialization\._get_layout) | collections\.(OrderedDict|Counter) | _codecs\.encode
    | builtins\.(set|bytearray|complex)""",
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
    dotted = {re.sub("^__builtin__ ", "builtins ", name).replace(" ", ".") for name in names}
    return sorted(name for name in dotted - {*PLAIN_DATA} if not _KNOWN_TO_TORCH.fullmatch(name))


def _globals(file: IO[bytes]) -> list[str]:
    operations = pickletools.genops(file)
    return [str(name) for code, name, _ in operations if code.name in ("GLOBAL", "INST")]
