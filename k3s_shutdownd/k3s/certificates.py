"""The node's name, from the certificate that the API server knows it by.

The `ssl` module decodes only a peer's or a CA's certificate, and one field doesn't justify `cryptography`.
Nothing is verified here: the API server does that.
"""

import re
import ssl
from pathlib import Path

from k3s_shutdownd.host.text_files import read_text_or_nothing

_PREFIX = "system:node:"
_COMMON_NAME = bytes([0x55, 0x04, 0x03])  # the object identifier 2.5.4.3
_SEQUENCE = 0x30


def node_name(certificate_chain: Path) -> str | None:
    """None if the file is missing or half written."""
    for pem in re.findall(f"{ssl.PEM_HEADER}[^-]*{ssl.PEM_FOOTER}", read_text_or_nothing(certificate_chain)):
        try:
            name = _subject_common_name(ssl.PEM_cert_to_DER_cert(pem))
        except (ValueError, IndexError):
            continue
        if name.startswith(_PREFIX):
            return name.removeprefix(_PREFIX)
    return None


def _subject_common_name(der: bytes) -> str:
    """Follows the structure in RFC 5280, section 4.1."""
    [certificate] = _contents(der)
    signed_part = _contents(certificate)[0]
    _algorithm, _issuer, _validity, subject, _key = _contents(signed_part, only_tag=_SEQUENCE)
    attributes = [_contents(attribute) for group in _contents(subject) for attribute in _contents(group)]
    return next((value.decode() for kind, value in attributes if kind == _COMMON_NAME), "")


def _contents(der: bytes, only_tag: int | None = None) -> list[bytes]:
    """The content of each element in a run of DER's tag, length and content."""
    contents = []
    while der:
        tag, length, start = der[0], der[1], 2
        if length & 0x80:  # the long form: this many bytes hold the length
            start += length & 0x7F
            length = int.from_bytes(der[2:start], "big")
        if start + length > len(der):
            raise ValueError("truncated")
        if only_tag in (None, tag):
            contents.append(der[start : start + length])
        der = der[start + length :]
    return contents
