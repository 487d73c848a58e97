"""Operating system services: standard streams, signals, atomic writes, locks, and the heap."""

import argparse
import ctypes
import io
import os
import re
import shlex
import signal
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TextIO

from PIL import Image

from readers.errors import InputError

PROJECT_ROOT = Path(__file__).resolve().parents[1]  # the checkout, or the installed package
IS_INSTALLED = __name__.startswith("piit.")

# ---- The terminal


class FailSafeStream:
    """An unbuffered text stream. A closed terminal or a broken pipe only discards its output."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        if isinstance(stream, io.TextIOWrapper):  # escape what the terminal cannot encode
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:  # redirect the descriptor, because Python flushes it again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Run a command: bad input exits with a message and no traceback, and printing cannot fail."""
    try:
        with (
            redirect_stdout(sys.stdout and FailSafeStream(sys.stdout)),
            redirect_stderr(sys.stderr and FailSafeStream(sys.stderr)),
            # Pillow warns about images that are within our own pixel limit.
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT, SIGTERM and SIGHUP, so that none interrupts a step."""
    received: list[int] = []
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)  # under nohup it stays ignored
    handlers = [signal.signal(key, lambda number, _: received.append(number)) for key in signals]
    try:
        yield received
    finally:
        for key, previous_handler in zip(signals, handlers):
            signal.signal(key, previous_handler)


def parse_name_value(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=PATH")
    return name, value


def format_command(entry_point: str, script: str, *arguments: object) -> str:
    """Return a quoted shell command: `entry_point` if PIIT is installed, else `python script`."""
    path: PurePath = PROJECT_ROOT / script
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    program = [entry_point] if IS_INSTALLED else ["python", path]
    quote = quote_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(argument)) for argument in [*program, *arguments])


def quote_for_windows(argument: str) -> str:
    """Both cmd and PowerShell accept double quotes, which no Windows file name contains."""
    return argument if re.fullmatch(r"[\w.:=/\\-]+", argument) else f'"{argument}"'


# ---- Files

REPLACE_RETRIES = 50  # 0.1 seconds apart


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Call `write(file)`. After any failure, `path` is the old file or the complete new one."""
    # The name has a fixed length, because that of `path` may be at the file system's limit.
    temporary_path = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary_path, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        replace_file(temporary_path, path)
    except (OSError, RuntimeError) as error:  # torch.save raises RuntimeError on a full disk
        cause = error.__context__ or error
        raise OSError(f"{path}: could not be written, and is unchanged: {cause}") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def replace_file(source: Path, destination: Path) -> None:
    """Call `os.replace` with retries: on Windows it fails while a reader has `destination` open."""
    for _ in range(REPLACE_RETRIES):
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.1)
    os.replace(source, destination)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The kernel releases it if the process is killed."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = acquire_lock(directory)
    except BlockingIOError, FileExistsError:
        raise InputError(f"{directory}: locked by another process. Use another --out.") from None
    try:
        yield
    finally:
        os.close(descriptor)
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def acquire_lock(directory: Path) -> int:
    """Return a file descriptor that holds the lock until it is closed."""
    if sys.platform == "win32":  # created exclusively, and deleted on close
        return os.open(directory / ".lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def trim_heap() -> None:
    """Return the free pages of glibc's heap to the kernel, even those between live allocations."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
