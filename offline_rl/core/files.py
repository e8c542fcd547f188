"""Writing files so that a crash leaves them whole or untouched."""

import contextlib
import functools
import operator
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from offline_rl.core import addresses
from offline_rl.core.errors import OfflineRLError


def is_left_by_a_file_manager(name: str) -> bool:
    return name.lower() in (".ds_store", ".directory", "thumbs.db", "desktop.ini") or name.startswith("._")


def copy_access(originals: Iterable[Path], new: Path, also: int = 0) -> None:
    """Give `new` the first one's owner and group, and no permission that any of them lacks, but for `also`."""
    stats = []
    for original in originals:
        with contextlib.suppress(FileNotFoundError):
            stats.append(original.stat())
    if not stats:
        return
    mode = functools.reduce(operator.and_, (stat.S_IMODE(each.st_mode) for each in stats))
    if hasattr(os, "chown"):  # Windows has no owners of this kind
        for owner in (-1, stats[0].st_uid):  # a user may choose among their groups, and only root the owner
            with contextlib.suppress(OSError):
                os.chown(new, owner, stats[0].st_gid)
    if new.stat().st_gid != stats[0].st_gid:  # the group's rights would go to another group
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # some file systems have no modes
        new.chmod(mode | also)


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


def lock_for(path: Path) -> Path:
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


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse a second writer. The lock ends with its process, however that ends."""
    refuse_uri(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = lock_for(path)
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
    """Give a temporary path, for a file or a folder, that becomes `path` only if the block succeeds.

    What it replaces passes on who may read and write it.
    """
    partial = beside(path, "partial")
    remove(partial)
    try:
        if path.is_file():
            partial.touch(0o600)
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
        _pass_on_access(path, partial)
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


def _pass_on_access(old: Path, new: Path) -> None:
    if old.is_dir() and new.is_dir():
        files = [entry for entry in old.iterdir() if entry.is_file() and not entry.name.startswith(".")]
        for entry in new.iterdir():
            if (old / entry.name).exists():
                _pass_on_access(old / entry.name, entry)
            elif entry.is_file():  # shards get new names
                copy_access(files, entry)
    if old.is_dir() == new.is_dir():
        copy_access([old], new)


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
    if path.exists() and not (path.is_dir() and all(is_left_by_a_file_manager(x.name) for x in path.iterdir())):
        raise OfflineRLError(f"{path} already exists. {remedy}, or choose another path.")
