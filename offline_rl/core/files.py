"""Writing files so that a crash leaves them whole or untouched."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from offline_rl.core import addresses
from offline_rl.core.errors import OfflineRLError


def beside(path: Path, purpose: str) -> Path:
    """A hidden helper file for `path`. Readers of the folder skip hidden files."""
    return path.with_name(f".{path.name}.{purpose}")


def final_name(partial: Path) -> str:
    """The name that a path from `replacing` is going to have."""
    return partial.name.removeprefix(".").removesuffix(".partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _lock_for(path: Path) -> Path:
    """One lock for all the names of a file, unless a link leads to where we may not write."""
    real = path.resolve()
    return beside(real if os.access(real.parent, os.W_OK) or not path.is_symlink() else path, "lock")


def is_locked(lock_path: Path) -> bool:
    """False too for a lock that a killed process left. The short wait is for others who are only looking."""
    try:
        if lock_path.exists():
            with filelock.FileLock(lock_path, timeout=0.2, thread_local=False):
                pass
    except filelock.Timeout:
        return True
    return False


def is_being_written(path: Path) -> bool:
    """Whether a `sole_writer` holds it."""
    return is_locked(_lock_for(path))


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse a second writer. The lock ends with its process, however that ends."""
    refuse_uri(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = _lock_for(path)
    lock = filelock.FileLock(lock_path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OfflineRLError(f"Another process is writing {path}. Wait for it, or choose another path.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_path.unlink()
        lock.release()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, for a file or a folder, that becomes `path` only if the block succeeds."""
    partial = beside(path, "partial")
    remove(partial)
    try:
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
        if partial.is_dir() and path.exists():  # a folder cannot be renamed over another
            remove(replaced := beside(path, "replaced"))
            path.rename(replaced)
            try:
                partial.rename(path)
            except BaseException:
                if not path.exists():
                    replaced.rename(path)
                raise
            remove(replaced)
        else:
            partial.replace(path)
    finally:
        remove(partial)


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)


def refuse_uri(path: str | os.PathLike[str]) -> None:
    """Taken for a local path, an address would become folders that are named after its secret."""
    if addresses.is_uri(text := os.fspath(path)):
        raise OfflineRLError(f"{addresses.without_credentials(text)}: a URI does not work here. Give a local path.")


def refuse_existing(path: Path, remedy: str = "Use --overwrite to replace it") -> None:
    refuse_uri(path)
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise OfflineRLError(f"{path} already exists. {remedy}, or choose another path.")
