"""A checkpoint's directory: its manifest, and the steps that replace one set of files with the next.

A save fills a staging directory, and takes effect when that is renamed to `.committed`. Its files are then
linked into their places, and `.committed` goes. While it exists, readers use it instead, so they never see a
mixture of two saves. A checkpoint at `wandb://name` is such a directory, kept as a Weights & Biases artifact.
"""

from __future__ import annotations

import importlib
import json
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from popxl.extending import PathLike, duplicate, locked, staging, sync
from popxl_addons._shared import abridged

FORMAT, VERSION = "popxl-checkpoint", 1
MANIFEST = "checkpoint.json"
MODEL = "model"
SESSION_INFO = "session_info.json"

_COMMITTED = ".committed"
_DELETING = ".deleting"
_SCHEME = "wandb://"

Stamp = tuple[int, ...]  # tells one save to a directory from any other


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit the session. Nothing was loaded."""


def _fingerprint(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file of a checkpoint."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is cut short or damaged: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name


class Manifest:
    """What one save wrote.

    Attributes:
        files: The size and checksum of each file, by its path in the checkpoint.
        variables: The `file` and `type` of each variable, by key.
    """

    def __init__(self, path: Path) -> None:
        content = read_json(path)
        version = content.get("version")
        if content.get("format") != FORMAT or not isinstance(version, int):
            raise CheckpointError(f"{path} is not the manifest of a popxl checkpoint")
        if version > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, but this popxl reads up to {VERSION}. Upgrade popxl"
            )
        self.files: dict[str, dict[str, int]] = content.get("files")  # type: ignore[assignment]
        self.variables: dict[str, dict[str, str]] = content.get("variables")  # type: ignore[assignment]
        if not (
            isinstance(self.files, dict)
            and isinstance(self.variables, dict)
            and all(_is_inside(name) and isinstance(entry, dict) for name, entry in self.files.items())
            and all(
                isinstance(entry, dict) and str(entry.get("file")) in self.files
                for entry in self.variables.values()
            )
        ):
            raise CheckpointError(f"{path} is damaged: its lists of files and variables are not valid")

    def verify_all_present(self, root: Path) -> None:
        """Refuse a checkpoint that has lost a file, other than the session's state, or a part of one, wanted or not."""
        if lost := [name for name in self.files if name != SESSION_INFO and not (root / name).is_file()]:
            raise CheckpointError(
                f"the checkpoint in {root} has lost {abridged(lost)}, so nothing was loaded. "
                "Copy it again, or resume from an earlier one"
            )
        for name, saved in self.files.items():
            if name != SESSION_INFO and (size := (root / name).stat().st_size) != saved.get("bytes"):
                raise _damaged(root / name, f"it has {size} bytes, but {saved.get('bytes')} were saved")

    def verify(self, root: Path, name: str) -> None:
        """Refuse a file whose bytes are not those that were saved."""
        if _fingerprint(root / name)["crc32"] != self.files[name].get("crc32"):
            raise _damaged(root / name, "its checksum has changed since it was saved")


def _damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut short or damaged: {problem}. If you replaced it on purpose, delete {MANIFEST}"
    )


def _has_unlisted_checkpoint(directory: Path) -> bool:
    """Whether it holds one with no manifest. `model/` alone proves nothing: it may hold only the user's files."""
    if not (directory / MODEL).is_dir():
        return False
    return (directory / SESSION_INFO).is_file() or any((directory / MODEL).glob("[!.]*.np[yz]"))


def current_root(directory: Path) -> Path | None:
    """Where the current files are, if there are any."""
    if (directory / _COMMITTED).is_dir():
        return directory / _COMMITTED
    if (directory / _DELETING).exists():
        return None
    return directory if (directory / MANIFEST).is_file() or _has_unlisted_checkpoint(directory) else None


@contextmanager
def reading(directory: Path) -> Iterator[tuple[Path, Manifest | None]]:
    """The directory that holds the current files, and their manifest. Saves wait until the block ends."""
    absent = FileNotFoundError(f"there is no checkpoint in {directory}")
    if not directory.is_dir():
        raise absent
    with locked(directory, shared=True):
        root = current_root(directory)
        if root is None:
            raise absent
        yield root, Manifest(root / MANIFEST) if (root / MANIFEST).exists() else None


def save(directory: Path, fill: Callable[[Path], dict[str, Any]]) -> Stamp:
    """Replace the checkpoint with the files that `fill` puts in a directory. It returns the manifest's `variables`."""
    with staging(directory) as scratch:
        root = scratch / "new"
        (root / MODEL).mkdir(parents=True)
        variables = fill(root)
        paths = sorted(root.rglob("*"))
        files = {path.relative_to(root).as_posix(): _fingerprint(path) for path in paths if path.is_file()}
        manifest = {"format": FORMAT, "version": VERSION, "variables": variables, "files": files}
        (root / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        for path in (*paths, root / MANIFEST, root):
            sync(path)
        with locked(directory):
            _publish(directory, scratch / "interrupted")
            root.rename(directory / _COMMITTED)
            sync(directory)
            _publish(directory, scratch / "published")
            return _stamp(directory)


def _stamp(directory: Path) -> Stamp:
    status = (directory / MANIFEST).stat()
    return status.st_ino, status.st_mtime_ns, _fingerprint(directory / MANIFEST)["crc32"]


def _listed_files(manifest: Path) -> set[str]:
    """A manifest that cannot be read lists nothing, so that a save can replace it."""
    try:
        return set(Manifest(manifest).files)
    except (CheckpointError, FileNotFoundError):
        return set()


def _remove(directory: Path, names: set[str]) -> None:
    """Remove files, and the directories below `directory` that this empties."""
    for name in sorted(names):
        (directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in list(PurePosixPath(name).parents)[:-1]:
                (directory / parent).rmdir()


def _publish(directory: Path, discard: Path) -> None:
    """Put a committed save in its place. Repeating it after an interruption is safe."""
    committed = directory / _COMMITTED
    if not committed.is_dir():
        return
    names = {path.relative_to(committed).as_posix() for path in committed.rglob("*") if path.is_file()}
    _remove(directory, (_listed_files(directory / MANIFEST) | _listed_files(directory / _DELETING)) - names)
    for name in sorted(names):
        duplicate(committed / name, directory / name)
    (directory / _DELETING).unlink(missing_ok=True)
    for parent in {(directory / name).parent for name in names}:
        sync(parent)
    committed.rename(discard)


def delete(directory: Path, stamp: Stamp) -> None:
    """Remove a save, unless another has replaced it, and its directory if nothing else is in it."""
    with suppress(FileNotFoundError, NotADirectoryError), locked(directory):
        if current_root(directory) != directory or _stamp(directory) != stamp:
            return
        (directory / MANIFEST).rename(directory / _DELETING)
        _remove(directory, _listed_files(directory / _DELETING))
        (directory / _DELETING).unlink()
        with suppress(OSError):
            directory.rmdir()


def artifact_name(location: PathLike) -> str | None:
    """None for a directory."""
    if not isinstance(location, str) or not location.startswith(_SCHEME):
        return None
    if location == _SCHEME:
        raise ValueError(f"{_SCHEME} must be followed by the name of an artifact")
    return location.removeprefix(_SCHEME)


def _wandb() -> Any:
    try:
        return importlib.import_module("wandb")
    except ImportError:
        raise ImportError(f"a {_SCHEME} checkpoint needs the wandb package: pip install wandb") from None


def local_directory(location: PathLike) -> Path:
    """The directory of a checkpoint, after downloading it if it is an artifact."""
    name = artifact_name(location)
    if name is None:
        return Path(location).expanduser()
    wandb, name = _wandb(), name if ":" in name else f"{name}:latest"
    return Path((wandb.run.use_artifact(name) if wandb.run else wandb.Api().artifact(name)).download())


@contextmanager
def uploading(name: str) -> Iterator[Path]:
    """A directory to fill, which becomes the artifact's next version."""
    wandb = _wandb()
    if wandb.run is None:
        raise RuntimeError(f"saving to {_SCHEME}{name} needs a run: call wandb.init() first")
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)
        artifact = wandb.Artifact(name, type="model")
        artifact.add_dir(directory)  # takes its own copy
        wandb.run.log_artifact(artifact)
