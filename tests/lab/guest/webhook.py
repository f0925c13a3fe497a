"""An admission webhook that allows everything: webhook.py CERTIFICATE KEY PORT"""

import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Reviewer(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        verdict = {"uid": request["uid"], "allowed": request["name"] != "refused-by-the-webhook"}
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({**review, "response": verdict}).encode())


if __name__ == "__main__":
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[1:3])
    server = ThreadingHTTPServer(("", int(sys.argv[3])), Reviewer)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
