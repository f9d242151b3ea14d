"""Writes an output folder so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import filelock

from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.core.validation import boolean, user_path

_SPARE_BYTES = 1 << 20  # This leaves room for the checksums and the file system's own records.
_EXPORT_FILE = "encoder.pdiparams"  # Every export has this file, and no conversion does.


class Destination:
    """An output folder. The constructor checks that it may be written, and changes nothing."""

    def __init__(
        self, output: str | os.PathLike[str], kind: Literal["conversion", "export"], *, overwrite: bool
    ) -> None:
        """`overwrite` replaces an earlier result of the same `kind`, and nothing else."""
        self.folder = Path(os.path.realpath(user_path("the output", output)))
        self._kind = kind
        self._overwrite = boolean("overwrite", overwrite)
        # The scratch folder lies beside the output, since a rename cannot leave a file system.
        self._scratch = self.folder.parent / f".{self.folder.name}.partial"
        self._new = self._scratch / "new"  # The result is written here, and then renamed to `folder`.
        self._old = self._scratch / "old"  # An earlier result is moved here just before that.
        with self._explain_os_errors():
            self._check()

    def protect(self, sources: Iterable[Path]) -> None:
        """Refuses a folder that holds any of these files, or what they link to."""
        for source in sources:
            target_folder = Path(os.path.realpath(source)).parent
            source_folder = Path(os.path.realpath(source.parent))
            if self.folder in (target_folder, source_folder):
                raise InputError(f"{self.folder} holds the source's files: write to another folder")

    @contextlib.contextmanager
    def draft(self, size: int) -> Iterator[Path]:
        """Yields an empty folder with room for `size` bytes.

        The folder becomes the output unless the block raises.
        """
        with self._explain_os_errors(), self._locked():
            try:
                self._clean_up()  # An earlier run may have been killed.
                self._check()
                self._check_free_space(size + _SPARE_BYTES)
                self._new.mkdir()
                yield self._new
                _sync(self._new)
                has_earlier_result = self._check()  # Files may have appeared in the meantime.
                if has_earlier_result:
                    self.folder.rename(self._old)
                self._new.rename(self.folder)
                _sync(self.folder.parent)
            finally:
                self._clean_up()
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _check(self) -> bool:
        """Rejects an output that must not be written. Tells whether there is an earlier result to replace."""
        folder = self.folder
        if not os.path.lexists(folder):
            return False
        if not folder.is_dir():
            raise InputError(f"{folder} exists, and is not a folder")
        if os.path.ismount(folder) or folder.samefile("."):
            raise InputError(f"{folder} is a mount point or the current folder: name a new folder inside it")
        entries = list(folder.iterdir())
        if not entries:
            return False

        our_files = _files_we_wrote(folder)
        foreign = sorted(path.name for path in entries if path.name not in our_files or path.is_dir())
        if foreign:
            raise InputError(
                f"{folder} holds files that fastdeploy-vl did not write, such as {foreign[0]}, "
                "and is never overwritten: name another folder"
            )
        earlier = "export" if _EXPORT_FILE in our_files else "conversion"
        if earlier != self._kind:
            raise InputError(
                f"{folder} holds an earlier {earlier}, which no {self._kind} replaces: name another folder"
            )
        if not self._overwrite:
            raise InputError(
                f"{folder} holds an earlier {earlier}: replace it with --overwrite (overwrite=True)"
            )
        return True

    def _check_free_space(self, needed: int) -> None:
        free = shutil.disk_usage(self._scratch).free
        if free < needed:
            raise FastDeployVLError(
                f"{self.folder} needs {needed / 1e6:,.0f} MB of disk; {free / 1e6:,.0f} MB are free"
            )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._scratch.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._scratch / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FastDeployVLError(f"another process is writing {self.folder}") from None
        try:
            yield
        finally:
            lock.release()

    def _clean_up(self) -> None:
        """Puts the earlier result back if nothing took its place, and deletes the rest."""
        if self._old.exists() and not os.path.lexists(self.folder):
            self._old.rename(self.folder)
        for folder in (self._new, self._old):
            if folder.exists():
                # The config goes first, so that a half-deleted folder never loads.
                (folder / "config.json").unlink(missing_ok=True)
                shutil.rmtree(folder)

    @contextlib.contextmanager
    def _explain_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FastDeployVLError(f"cannot write {self.folder}: {error.strerror or error}") from error


def _files_we_wrote(folder: Path) -> set[str]:
    """Returns the names in the folder's checksums, and that file's own. There are none if it is damaged."""
    if not checksums.exist(folder):
        return set()
    try:
        return {*checksums.read(folder), checksums.CHECKSUMS}
    except CheckpointError:
        return set()


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
