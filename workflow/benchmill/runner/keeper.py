"""Run a user's program, and end all that it has started when it or our parent ends."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from benchmill.runner.lifetime import adopt_orphans, die_with_parent, kill_descendants

# A server is given this long to free its GPUs, or `docker run` to stop its container.
GRACE_SECONDS = 10


def main(folder: str, *command: str) -> int:
    """Return the program's exit code as a shell would."""
    os.setsid()  # The signal below then reaches the program's processes, and no others.
    adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    program = None
    try:
        program = subprocess.Popen(command, cwd=folder, preexec_fn=die_with_parent)
        code = program.wait()
        return 128 - code if code < 0 else code
    except OSError as error:
        os.write(2, os.fsencode(f"{command[0]} cannot be run: {error.strerror}\n"))
        return 127
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            if program:
                program.wait(GRACE_SECONDS)
        return 0
    finally:
        kill_descendants(os.getpid())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
