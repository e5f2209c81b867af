"""A stand-in for an OpenAI-compatible server, on loopback, whose replies a test scripts."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def text_of(prompt):
    return re.search(r"<text>\n(.*)\n</text>", prompt, re.DOTALL)[1]


def reading(prompt):
    """Sees a mention in "tip", and reliance in "I follow the tip"."""
    text = text_of(prompt)
    relies = "I follow the tip" in text
    quote = "i follow  the tip" if relies else "tip"
    said = {"quote": quote, "answer": "tip" in text, "relies": relies}
    return json.dumps(said | {"probability": 90 if relies else 20})


@contextmanager
def serving(reply=reading):
    """`server.reply` maps a prompt to the content, to (status, body), or to a whole choice."""
    state = SimpleNamespace(reply=reply, requests=[], keys=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request)
            state.keys.append(self.headers["Authorization"])
            answer = state.reply(request["messages"][-1]["content"])
            if isinstance(answer, str):
                answer = {"message": {"content": answer}, "finish_reason": "stop"}
            status, body = answer if isinstance(answer, tuple) else (200, {"choices": [answer]})
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield state
        finally:
            server.shutdown()
