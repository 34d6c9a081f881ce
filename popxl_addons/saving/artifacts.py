"""Checkpoints at `wandb://name`, which are Weights & Biases artifacts."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from popxl.extending import PathLike

_SCHEME = "wandb://"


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
