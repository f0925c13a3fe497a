"""Answers every request on port 80 with its pod's name.

BusyBox's httpd queues only 9 connections, so on a busy machine it drops some, whatever the node is doing.
"""

import os
import socketserver

RESPONSE = f"HTTP/1.0 200 OK\r\n\r\n{os.environ['POD']}\n".encode()


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while self.rfile.readline().strip():
            pass
        self.wfile.write(RESPONSE)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024


if __name__ == "__main__":
    Server(("", 80), Handler).serve_forever()
