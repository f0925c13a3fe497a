"""What a library's error means, in an operator's words."""

import os
import ssl


def cause_of(error: BaseException, otherwise: str) -> str:
    """Libraries wrap the system's error, and add their own jargon to it."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    for each in reversed(chain):
        if isinstance(each, ssl.SSLCertVerificationError):
            return each.verify_message
        if isinstance(each, ssl.SSLError):
            return (each.reason or "not a valid certificate or key").replace("_", " ").lower()
        if isinstance(each, OSError) and each.errno:
            return (os.strerror(each.errno) if each.errno > 0 else each.strerror or otherwise).lower()
    return otherwise
