"""This child process makes the system calls that a dead file server can block for good.

It reads one JSON request a line and answers each from a thread of its own, so one mount never waits for another.
"""

import ctypes
import json
import os
import sys
import threading

MNT_FORCE, MNT_DETACH, UMOUNT_NOFOLLOW = 1, 2, 8
MS_PRIVATE = 1 << 18

libc = ctypes.CDLL(None, use_errno=True)


def perform(action: str, path: bytes) -> int:
    """Returns an errno, or 0."""
    if action == "sync":
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
        except OSError as error:
            return error.errno or 0
        failed = libc.syncfs(descriptor)
        os.close(descriptor)
    elif action == "isolate":
        failed = libc.mount(None, path, None, ctypes.c_ulong(MS_PRIVATE), None)
    else:
        failed = libc.umount2(path, UMOUNT_NOFOLLOW | {"unmount": 0, "force": MNT_FORCE, "detach": MNT_DETACH}[action])
    return ctypes.get_errno() if failed else 0


def answer(number: int, action: str, path: str) -> None:
    os.write(1, f"{number} {perform(action, os.fsencode(path))}\n".encode())


if __name__ == "__main__":
    for line in sys.stdin:
        threading.Thread(target=answer, args=json.loads(line), daemon=True).start()
