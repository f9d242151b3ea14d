"""An output folder that appears whole or not at all."""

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

_SPARE_BYTES = 1 << 20  # for the checksums and the file system's own records
_EXPORT_FILE = "encoder.pdiparams"  # every export has it, and no conversion does


class Destination:
    """Constructing it checks that the folder may be written, and changes nothing."""

    def __init__(
        self, output: str | os.PathLike[str], kind: Literal["conversion", "export"], *, overwrite: bool
    ) -> None:
        """`overwrite` replaces an earlier result of the same `kind`, and nothing else."""
        self.folder = Path(os.path.realpath(user_path("the output", output)))
        self._kind, self._overwrite = kind, boolean("overwrite", overwrite)
        # Beside the folder, since a rename cannot leave a file system.
        self._scratch = self.folder.parent / f".{self.folder.name}.partial"
        self._new, self._old = self._scratch / "new", self._scratch / "old"
        with self._explained():
            self._check()

    def protect(self, sources: Iterable[Path]) -> None:
        """Refuses a folder that holds any of these files, or what they link to."""
        for source in sources:
            if self.folder in (Path(os.path.realpath(source)).parent, Path(os.path.realpath(source.parent))):
                raise InputError(f"{self.folder} holds the source's files: write to another folder")

    @contextlib.contextmanager
    def draft(self, size: int) -> Iterator[Path]:
        """An empty folder with room for `size` bytes. It becomes the output unless the block raises."""
        with self._explained(), self._locked():
            try:
                self._tidy()  # after a run that was killed
                self._check()
                if (free := shutil.disk_usage(self._scratch).free) < (needed := size + _SPARE_BYTES):
                    raise FastDeployVLError(
                        f"{self.folder} needs {needed / 1e6:,.0f} MB of disk; {free / 1e6:,.0f} MB are free"
                    )
                self._new.mkdir()
                yield self._new
                _sync(self._new)
                if self._check():  # once more, since files may have appeared in the meantime
                    self.folder.rename(self._old)
                self._new.rename(self.folder)
                _sync(self.folder.parent)
            finally:
                self._tidy()
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _check(self) -> bool:
        """Whether there is an earlier result to replace."""
        folder = self.folder
        if not os.path.lexists(folder):
            return False
        if not folder.is_dir():
            raise InputError(f"{folder} exists, and is not a folder")
        if os.path.ismount(folder) or folder.samefile("."):
            raise InputError(f"{folder} is a mount point or the current folder: name a new folder inside it")
        if not (entries := list(folder.iterdir())):
            return False
        own: set[str] = set()
        if checksums.exist(folder):
            with contextlib.suppress(CheckpointError):
                own = {*checksums.read(folder), checksums.CHECKSUMS}
        if foreign := sorted(path.name for path in entries if path.name not in own or path.is_dir()):
            raise InputError(
                f"{folder} holds files that fastdeploy-vl did not write, such as {foreign[0]}, "
                "and is never overwritten: name another folder"
            )
        if (earlier := "export" if _EXPORT_FILE in own else "conversion") != self._kind:
            raise InputError(
                f"{folder} holds an earlier {earlier}, which no {self._kind} replaces: name another folder"
            )
        if not self._overwrite:
            raise InputError(
                f"{folder} holds an earlier {earlier}: replace it with --overwrite (overwrite=True)"
            )
        return True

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

    def _tidy(self) -> None:
        """Puts the earlier result back if nothing took its place, and deletes the rest."""
        if self._old.exists() and not os.path.lexists(self.folder):
            self._old.rename(self.folder)
        for folder in (self._new, self._old):
            if folder.exists():
                (folder / "config.json").unlink(missing_ok=True)  # first, so that a remnant never loads
                shutil.rmtree(folder)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FastDeployVLError(f"cannot write {self.folder}: {error.strerror or error}") from error


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
