"""Show text from elsewhere in a terminal, which must not obey it."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    r"""Spell out each control character but newlines and tabs, as `\x1b`."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def print_note(text: object) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)
