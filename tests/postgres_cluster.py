"""A private PostgreSQL server on loopback that can be crashed. For the restart tests and benchmarks/load.py."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def programs():
    """The folder of the server's programs, or None."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).parent


class Cluster:
    def __enter__(self):
        self.user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
        self.data = tempfile.mkdtemp(prefix="fsm-agent-postgres.")
        if self.user:
            shutil.chown(self.data, self.user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *error):
        self.crash()
        shutil.rmtree(self.data)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def crash(self):
        """Stop with no checkpoint, so that unsynced commits are lost and the next start has to recover."""
        if Path(self.data, "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *words):
        command = [programs() / program, "-D", self.data, *words]
        subprocess.run(command, cwd=self.data, user=self.user, check=True, stdout=subprocess.DEVNULL)
