"""A rehearsal's sites and tasks: one page behind a login on loopback, and a task for each kind of evaluator."""

import json
import os
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from experiments.command import Arguments
from experiments.webarena.data import Record
from experiments.webarena.sites import SITES
from experiments.webarena.tables import FILES

LOGIN = '<form method="post"><input name="user"><input type="password" name="password"><button>Log in</button></form>'
HOME = '<h1 id="stock">7 in stock</h1><a href="/orders">Orders</a>'
CHECKS: list[Record] = [
    {"eval_types": ["string_match"], "reference_answers": {"fuzzy_match": ["seven"], "must_include": ["7"]}},
    {
        "eval_types": ["string_match", "url_match", "program_html"],
        "reference_answers": {"exact_match": "7"},
        "reference_url": "__SHOPPING_ADMIN__",
        "url_note": "GOLD in PRED",
        "program_html": [{"url": "last", "locator": "", "required_contents": {"must_include": ["7 in stock"]}}],
    },
]


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    """With task files of their own, users rehearse on their own sites. Otherwise those are left alone."""
    if not any(given[split] for split in FILES):
        site = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Shop))
        Thread(target=site.serve_forever, daemon=True).start()
        stack.callback(site.shutdown)
        os.environ.update({f"WA_{name.upper()}": f"http://127.0.0.1:{site.server_port}" for name in SITES})
        os.environ.update(WA_OTHER_SERVERS="", WA_RESET_COMMAND="true")
        for split in FILES:
            given[split] = str(given.path("runs") / f"{split}.json")
            given.path(split).write_text(json.dumps([_task(split, number) for number in range(len(CHECKS))]))
    return ['do(action="Click", element="0")', 'exit(message="7")', 'exit(message="8")']


def _task(split: str, number: int) -> Record:
    intent = f"How many of item {split}-{number} are in stock?"
    where = {"sites": ["shopping_admin"], "start_url": "__SHOPPING_ADMIN__", "require_login": True}
    return {"task_id": number, "intent": intent, **where, "eval": CHECKS[number]}


class _Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write((HOME if "Cookie" in self.headers else LOGIN).encode())

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(303)
        self.send_header("Location", "/")
        self.send_header("Set-Cookie", "session=1")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Requests are not printed."""
