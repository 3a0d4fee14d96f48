"""Answer each POST of a text with its outputs, from the package in embedder/."""

import json
import queue
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from embedder.predict import load_pipeline

pipeline = load_pipeline()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            outputs = pipeline.submit(text).result()
            status, reply = 200, {name: array.tolist() for name, array in outputs.items()}
        except (ValueError, queue.Full) as error:
            status, reply = 503 if isinstance(error, queue.Full) else 400, {"error": str(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
