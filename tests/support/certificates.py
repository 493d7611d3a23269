"""A throw-away certificate authority, and a server certificate that it signed."""

import subprocess
from pathlib import Path


class Certificates:
    """`ca`, `cert` and `key` are paths. The certificate is good for `localhost` and for no other name."""

    def __init__(self, folder):
        folder = Path(folder)
        self.ca, self.cert, self.key = folder / "ca.pem", folder / "server.pem", folder / "server.key"
        ca_key = folder / "ca.key"
        _issue(self.ca, ca_key, "Test authority", ["keyUsage=critical,keyCertSign"])
        _issue(
            self.cert,
            self.key,
            "localhost",
            ["subjectAltName=DNS:localhost", "basicConstraints=CA:FALSE"],
            signer=["-CA", self.ca, "-CAkey", ca_key],
        )


def _issue(cert, key, name, extensions, signer=()):
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}", *signer]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-keyout", key, "-out", cert]
    for extension in extensions:
        command += ["-addext", extension]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
