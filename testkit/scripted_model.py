"""Stands in for Anthropic's Messages API on loopback.

Usage: scripted_model.py PORT AT_ONCE. It prints its port. For a prompt that holds `create NAME`,
the model writes that file with the Write tool, commits it with Bash, and says so. No prompt is
answered until AT_ONCE of them have come. Any key but `dummy-key` gets a 401.
"""

import json
import re
import sys
import threading
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

KEY = "dummy-key"
GATE = threading.Barrier(int(sys.argv[2]))


def next_block(request: Json) -> Json:
    """What the model does next, judging by how many tool results it has had."""
    conversation = json.dumps(request["messages"])
    asked = re.search(r"create ([\w.]+\.txt)", conversation)
    # Titles and summaries come with one tool or none, and are no part of the script.
    if not asked or len(request.get("tools", [])) < 2:
        return {"type": "text", "text": "Nothing to do."}
    name = asked.group(1)
    steps = conversation.count('"type": "tool_result"')
    if steps == 0:
        GATE.wait(timeout=120)
        folder = re.search(r"[Ww]orking directory: (/[^\\\"]+)", json.dumps(request))
        path = f"{folder.group(1)}/{name}" if folder else name
        return {"type": "tool_use", "name": "Write", "input": {"file_path": path, "content": f"{name}\n"}}
    if steps == 1:
        return {"type": "tool_use", "name": "Bash", "input": {"command": f"git add -A && git commit -m 'Add {name}'"}}
    return {"type": "text", "text": f"Created {name}."}


def events(request: Json) -> Iterator[Json]:
    """The stream of one reply."""
    block = next_block(request)
    is_tool = block["type"] == "tool_use"
    usage = {"input_tokens": 100, "output_tokens": 20}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    yield {"type": "message_start", "message": message | {"model": request["model"], "usage": usage}}
    if is_tool:
        start = block | {"id": f"toolu_{uuid.uuid4().hex}", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    else:
        start = block | {"text": ""}
        delta = {"type": "text_delta", "text": block["text"]}
    yield {"type": "content_block_start", "index": 0, "content_block": start}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if is_tool else "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


class Handler(BaseHTTPRequestHandler):
    """Answers `POST /v1/messages`, and refuses all else."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.split("?")[0] != "/v1/messages":
            self.reply(404, "application/json", "{}")
        elif self.headers.get("x-api-key") != KEY:
            error = {"type": "error", "error": {"type": "authentication_error", "message": "invalid x-api-key"}}
            self.reply(401, "application/json", json.dumps(error))
        else:
            stream = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events(json.loads(body)))
            self.reply(200, "text/event-stream", "".join(stream))

    def reply(self, status: int, content_type: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
