"""Keeps numbers in SQLite. A client sends one and gets `ok` once it is committed, or sends `all` and gets them all.

sqlite_writer.py FILE PORT
"""

import signal
import socketserver
import sqlite3
import sys


class Handler(socketserver.StreamRequestHandler):
    timeout = 2

    def handle(self):
        request = self.rfile.readline().strip()
        if request == b"all":
            self.wfile.write(" ".join(str(row) for (row,) in database.execute("SELECT id FROM rows")).encode() + b"\n")
        elif request:
            database.execute("INSERT INTO rows VALUES (?)", [int(request)])
            self.wfile.write(b"ok\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Like many a small app, it keeps the file locked, so a second one waits here until the first has gone.
    database = sqlite3.connect(sys.argv[1], timeout=3600, isolation_level=None)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    database.executescript("BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY); COMMIT")
    socketserver.TCPServer.allow_reuse_address = True
    socketserver.TCPServer(("", int(sys.argv[2])), Handler).serve_forever()
