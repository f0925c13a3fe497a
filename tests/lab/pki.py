"""The cluster's certificates. Elliptic curves, because RSA keys take long to make."""

from __future__ import annotations

import base64
from pathlib import Path

from .system import run

NEW = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


class Pki:
    def __init__(self, directory: Path) -> None:
        self.dir = directory
        self.ca = directory / "ca.crt"
        directory.mkdir()
        run(
            *NEW,
            "-subj",
            "/CN=lab-ca",
            "-addext",
            "keyUsage=keyCertSign",
            "-keyout",
            directory / "ca.key",
            "-out",
            self.ca,
        )

    def issue(self, name: str, subject: str, *addresses: str) -> tuple[Path, Path]:
        """Returns the certificate and its key. An address is an IPv4 address or a DNS name."""
        cert, key = self.dir / f"{name}.crt", self.dir / f"{name}.key"
        alternatives = ",".join(f"{'IP' if address[0].isdigit() else 'DNS'}:{address}" for address in addresses)
        names = ["-addext", f"subjectAltName={alternatives}"] if addresses else []
        signer = ("-CA", self.ca, "-CAkey", self.dir / "ca.key", "-addext", "basicConstraints=CA:FALSE")
        run(*NEW, "-subj", subject, *signer, *names, "-keyout", key, "-out", cert)
        return cert, key


def kubeconfig(url: str, ca: str | Path, cert: str | Path, key: str | Path, embed: bool = False) -> str:
    def field(name: str, file: str | Path) -> str:
        return f"{name}-data: {base64.b64encode(Path(file).read_bytes()).decode()}" if embed else f"{name}: {file}"

    return f"""apiVersion: v1
clusters:
- cluster:
    server: {url}
    {field("certificate-authority", ca)}
  name: local
contexts:
- context:
    cluster: local
    namespace: default
    user: user
  name: Default
current-context: Default
kind: Config
users:
- name: user
  user:
    {field("client-certificate", cert)}
    {field("client-key", key)}
"""
