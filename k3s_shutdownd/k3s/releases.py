"""This module knows what differs between k3s's releases."""

import re

_FIRST_TO_RUN_ON = {31: 14, 32: 10, 33: 6, 34: 2}
"""For each minor version of Kubernetes, this is the first patch release with k3s-io/k3s#12913."""


def runs_on_after_term(version: str) -> bool:
    """Says whether kubelet and flannel last until the datastore has stopped. `version` is like `v1.33.6+k3s1`."""
    if not (numbers := re.match(r"v1\.(\d{1,4})\.(\d{1,4})", version)):
        return False
    minor, patch = map(int, numbers.groups())
    return minor > max(_FIRST_TO_RUN_ON) or (minor in _FIRST_TO_RUN_ON and patch >= _FIRST_TO_RUN_ON[minor])
