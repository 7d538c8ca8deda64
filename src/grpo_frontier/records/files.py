"""Writing files that a kill or a full disk cannot damage, and locking them."""

import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from grpo_frontier.spec import objects

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def replace_file(path: Path, data: bytes) -> None:
    """In one step, so that a reader sees the old or the new and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with _naming(path):
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Gives a folder to write, which takes the place of `folder` once it is whole on the disk."""
    recover_folder(folder)
    partial, previous = _beside(folder)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.rglob("*"):
            if path.is_file():  # safetensors makes its files private, whatever the umask
                path.chmod(partial.stat().st_mode & 0o666)
            _flush(path)
        _flush(partial)
        if folder.exists():
            folder.rename(previous)
        partial.rename(folder)
        _flush(folder.parent)
    finally:
        recover_folder(folder)


def recover_folder(folder: Path) -> None:
    """Clear up after `replacing_folder`, wherever it was stopped."""
    partial, previous = _beside(folder)
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path) -> tuple[Path, Path]:
    return folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.previous")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # some network shares cannot flush a folder
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def keep_objects(settings: Mapping[str, Any], folder: Path) -> None:
    """Give a folder the stored objects that these settings name. Hard links take no space."""
    for source in objects.folders_of(settings):
        target = objects.folder_for(source.name, folder)
        if source.is_dir() and not target.exists():
            with replacing_folder(target) as partial:
                shutil.copytree(source, partial, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)


def append_to_file(path: Path, lines: bytes) -> None:
    """In one write, and on a fresh line even if the last writer was cut short."""
    with _naming(path), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            lines = lines if file.read(1) == b"\n" else b"\n" + lines
        file.write(lines)


def whole_lines(path: Path) -> Iterator[tuple[bytes, Any]]:
    """Each line of JSON with its value, less those that a kill or a full disk cut short."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                value = json.loads(line)
                yield line.rstrip() + b"\n", value


def blank_torn_lines(path: Path) -> None:
    """Torn lines become spaces before the next line, so that readers keep their offsets."""
    with path.open("r+b") as file:
        offset = 0
        for line in file.readlines()[:-1]:  # another process may be writing the last
            try:
                json.loads(line)
            except ValueError:
                os.pwrite(file.fileno(), b" " * len(line), offset)
            offset += len(line)


def lock(descriptor: int, shared: bool = False, wait_s: float = 0.0) -> bool:
    """Lock an open file or folder until it is closed. False if another process holds it."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
            continue
        except OSError:  # some clusters' file systems have no locks, and runs must work there
            pass
        return True


def is_disk_full(error: BaseException) -> bool:
    """By its text, because safetensors and torch raise errors of their own."""
    return any(os.strerror(number) in str(error) for number in _DISK_FULL)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a failed write names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
