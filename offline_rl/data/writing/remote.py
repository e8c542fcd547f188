"""Sending a finished file or folder to a remote store, where a folder cannot appear in one step."""

import contextlib
import posixpath
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from offline_rl.core import addresses
from offline_rl.core.errors import DataError
from offline_rl.data.reading.paths import UNFINISHED_UPLOAD


class Upload:
    """Refuses at once an address that is taken."""

    def __init__(self, uri: str, overwrite: bool) -> None:
        self.uri, self.shown, self.overwrite = uri, addresses.without_credentials(uri), overwrite
        with self._reporting():
            self.system, self.path = fs.FileSystem.from_uri(addresses.escaped(uri))
            self._check_free(overwrite)

    def send(self, local: Path) -> None:
        with self._reporting():
            self._check_free(self.overwrite and local.is_file())
            if local.is_dir():
                self._send_folder(local)
            else:
                self._send_file(local, self.path)

    def _check_free(self, replaces_a_file: bool) -> None:
        found = self.system.get_file_info(self.path)
        if found.is_file and not replaces_a_file:
            remedy = "Choose another address" if self.overwrite else "Use --overwrite to replace it"
            raise DataError(f"{self.shown} already exists. {remedy}.")
        if found.type == fs.FileType.Directory:
            inside = self.system.get_file_info(fs.FileSelector(self.path, recursive=True))
            if any(entry.base_name == UNFINISHED_UPLOAD for entry in inside):
                raise DataError(f"{self.shown} holds an unfinished upload. Delete it, or choose another address.")
            if any(entry.is_file for entry in inside):
                raise DataError(f"{self.shown} already exists. Choose another address.")

    def _send_file(self, local: Path, path: str) -> None:
        fs.copy_files(str(local), path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=self.system)

    def _send_folder(self, local: Path) -> None:
        """Readers refuse the folder for as long as it holds the marker, which comes first and goes last."""
        marker, sent = posixpath.join(self.path, UNFINISHED_UPLOAD), []
        self.system.create_dir(self.path)
        with self.system.open_output_stream(marker) as stream:
            stream.write(b"This folder is incomplete: offline-rl is still writing it, or was interrupted.\n")
        try:
            for entry in sorted(local.rglob("*")):  # which puts Minari's metadata after its data
                path = posixpath.join(self.path, entry.relative_to(local).as_posix())
                if entry.is_dir():
                    self.system.create_dir(path)
                else:
                    sent.append(path)
                    self._send_file(entry, path)
        except BaseException:
            with contextlib.suppress(OSError):  # then the marker stays
                for found in self.system.get_file_info([*sent, marker]):
                    if found.is_file:
                        self.system.delete_file(found.path)
            raise
        self.system.delete_file(marker)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DataError(f"Cannot write {self.shown}: {addresses.redacted(error, self.uri)}") from None
