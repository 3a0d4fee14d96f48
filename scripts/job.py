"""Run one fetch, export, quantize, engine or measure job. The argument is its job.json."""

import sys

from benchmill.runner.client import main

sys.exit(main("benchmill.runner.entry", *sys.argv[1:]))
