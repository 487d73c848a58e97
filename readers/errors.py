"""Reporting invalid user input."""

import sys


class InputError(ValueError):
    """A file, flag or argument is invalid. The message names it, and states the cause."""


def report_skipped(reason: object) -> None:
    print(f"skipped {reason}", file=sys.stderr)
