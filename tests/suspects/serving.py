"""Real HTTP servers on 127.0.0.1, and helpers that query a suspect."""

import socket
import threading
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request
from PIL import Image

from sslwm.constants import TextPair
from sslwm.suspects.loading import open_suspect
from sslwm.suspects.options import SuspectOptions

# Every test server answers by the same rule: `long` from 6 characters, `red` for a mostly red image.
TEXTS = ["a", 'say "{{pair}}"\n', "żółć", "...", "a longer one"] * 2
TEXT_LABELS = ["short", "long", "short", "short", "long"] * 2
PAIRS = [TextPair("ab", "c"), TextPair("abc", "defg"), TextPair("a", "bcdefg")]
PAIR_LABELS = ["short", "long", "long"]
IMAGES = [Image.new("RGB", (40, 30), color) for color in ("red", "blue", "red")]
IMAGE_LABELS = ["red", "other", "red"]


def classify_text(*texts):
    return "long" if len("".join(texts)) >= 6 else "short"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serve_app(app):
    """Serve the ASGI application `app`, and yield its URL."""
    config = uvicorn.Config(app, log_level="critical", lifespan="off", timeout_graceful_shutdown=0)
    server = uvicorn.Server(config)
    # The server closes this when it stops. Until it starts, connections wait in the backlog.
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True


@contextmanager
def serve_handler(handler):
    """Pass every POST request to the coroutine `handler`, and yield the server's URL."""
    app = FastAPI()

    @app.post("/{path:path}")
    async def handle_post(request: Request):
        return await handler(request)

    with serve_app(app) as url:
        yield url


def open_test_suspect(target, modality="text", samples=(), **options):
    return open_suspect(target, modality, SuspectOptions(**options), samples)


def collect_replies(suspect, inputs):
    """Return the replies in arrival order, after checking that each input has exactly one."""
    replies = []
    suspect.ask(inputs, replies.append)
    assert sorted(position for reply in replies for position in reply.positions) == list(range(len(inputs)))
    return replies


def sort_answers(replies):
    """Return the answers in input order, with vectors as lists."""
    answers = {
        position: answer
        for reply in replies
        for position, answer in zip(reply.positions, reply.answers, strict=True)
    }
    return [answer.tolist() if hasattr(answer, "tolist") else answer for _, answer in sorted(answers.items())]


def query_suspect(target, inputs, **options):
    modality = "image" if isinstance(inputs[0], Image.Image) else "text"
    return sort_answers(collect_replies(open_test_suspect(target, modality, inputs, **options), inputs))
