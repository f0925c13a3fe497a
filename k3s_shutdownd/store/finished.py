"""The stop hook takes this shortcut through the checkpoint, since the daemon has nearly always done the work.

Loading the schemas and replaying every line would add 0.2 s or more to each power-off.
"""

import contextlib
import json

from k3s_shutdownd.store.paths import Paths

CHECKPOINT = "progress.jsonl"


def note_stop_if_finished(paths: Paths, at: float) -> bool:
    """Does what `Checkpoint` would if logind's shutdown has ended. In any other case, or in doubt, returns False."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        file = paths.runtime / CHECKPOINT
        lines = file.read_bytes().split(b"\n")
        begin, end = [json.loads(line) for line in lines if line.startswith((b'{"begin"', b'{"end"'))][-2:]
        if begin["begin"]["trigger"] == "logind" and end["end"] in ("clean", "unclean"):
            with file.open("a") as log:
                log.write("\n" + json.dumps({"step": "system-stopped", "subject": "", "at": at, "value": None}))
            return True
    return False
