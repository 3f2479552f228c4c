"""Stands between this program and an MCP server, so that the server's processes never outlive it.

Run as `python mcp_guard.py OWNER_PID COMMAND...`, as the leader of a new process group. An owner that is killed
can clean nothing up, and a server that is busy in a call may never notice that its input has closed.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

POLL_SECONDS = 0.2
GRACE_SECONDS = 1.0


def guard(owner: int, command: list[str]) -> None:
    # A handler, since SIG_IGN would be inherited by the server.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{error.strerror}: {os.path.basename(command[0])}")
    # Either end must see the pipes close when the other goes.
    os.close(0)
    os.close(1)

    def ends_within(seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            server.wait(seconds)
        return server.returncode is not None

    while not ends_within(POLL_SECONDS) and os.getppid() == owner:
        pass
    os.killpg(os.getpid(), signal.SIGTERM)
    ends_within(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    guard(int(sys.argv[1]), sys.argv[2:])
