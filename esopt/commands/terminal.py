"""Writing to the terminal."""

import logging
import re
import sys

from tqdm import tqdm


def printable(text: str) -> str:
    """Text from a model or an environment must not be able to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


class Console(logging.Handler):
    """Prints log messages above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(level + printable(record.getMessage()), file=sys.stderr)
