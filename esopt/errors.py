"""The error that users are meant to read."""


class EsoptError(Exception):
    """A problem that the user can fix. The command line shows its message without a traceback."""
