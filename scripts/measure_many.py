"""Measure several targets and groups. The argument is a JSON list of their folders."""

import sys

from benchmill.runner.client import main

sys.exit(main("benchmill.runner.entry", *sys.argv[1:]))
