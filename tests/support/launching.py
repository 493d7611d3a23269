"""What every throw-away server needs: its program, a port, a folder and a life cycle."""

import glob
import os
import random
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from tests.support.processes import Process
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"

_reservations = []


class MissingProgram(RuntimeError):
    """A server is not installed on this machine."""


def find_program(name, *preferred):
    """Look in the `preferred` folders (glob patterns), then on PATH, then in `.servers/bin`."""
    folders = [folder for pattern in preferred for folder in sorted(glob.glob(pattern), reverse=True)]
    folders += [os.environ.get("PATH", ""), str(ROOT / ".servers" / "bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise MissingProgram(f"{name} is not installed; .ci/install shows how to get it")
    return found


def free_port():
    """A loopback port that stays ours while its server is down.

    It lies below the range that outgoing connections draw from, and we hold the UDP port of the same
    number, which other test processes take as a reservation.
    """
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


class Server:
    """One server process. Its port and data outlast `stop` and `kill`; `close` or a `with` block ends all."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"backbeat-{type(self).__name__.lower()}-"))
        self.process = None

    def command(self):
        raise NotImplementedError

    def popen_options(self):
        return {}

    def is_ready(self):
        return is_listening(self.port)

    @property
    def running(self):
        return self.process is not None and self.process.running

    def start(self):
        if not self.running:
            self.kill()
            log_path = self.folder / "server.log"
            self.process = Process(self.command(), log_path, cwd=self.folder, **self.popen_options())
            self.process.wait_while_running(self.is_ready, f"{type(self).__name__} to be ready", timeout=120)
        return self

    def stop(self):
        """Shut down in good order."""
        if self.running:
            self.process.thaw()
            self.process.signal(self.stop_signal)
            self.process.wait()
        self.kill()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            wait_until(lambda: not is_listening(self.port))

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        """Keep the sockets open, and answer nothing."""
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()
