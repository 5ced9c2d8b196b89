"""A judge and an analyst behind OpenAI's chat API, served by `transformers serve` on loopback."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from esopt import EsoptError

_PATCH = {"edits": [{"op": "add_section", "target_section": "Rehearsed", "content": "Read the question twice."}]}
MODELS = {  # what each always replies. The analyst's serves as a report and as a patch.
    "rehearsal/judge": "That is correct.",
    "rehearsal/analyst": f"## Lesson: Read\nRead the question twice.\n{json.dumps(_PATCH)}",
}
PATIENCE = 300.0  # seconds


@contextmanager
def serving(log: Path) -> Iterator[str]:
    """Yields its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    options = [f"--host={address[0]}", f"--port={address[1]}", "--device=cpu"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not _listens(address):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise EsoptError(f"`transformers serve` did not start. Its output is in {log}")
                time.sleep(0.2)
            yield f"http://{address[0]}:{address[1]}/v1"
        finally:
            server.terminate()


def _listens(address: tuple[str, int]) -> bool:
    with suppress(OSError), socket.create_connection(address):
        return True
    return False
