"""The files of an exported project: the library's sources, its data, and a program that runs it."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, BinaryIO, NoReturn

from popxl._base.durable import replacing_files
from popxl._ir import Buffer, Stream
from popxl._ir.tensor.spec import nbytes_of
from popxl.backends.poplar import cpp
from popxl.backends.poplar.project import (
    ALL_REPLICAS,
    CODELETS,
    Project,
    generate,
    ipus_per_replica,
    runtime_file,
    runtime_sources,
)
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.rounding import run_key
from popxl.compiler.target import Executable
from popxl.utils import Array

_FORMAT = {"format": "popxl poplar project", "version": 2}
_WEIGHTS_FORMAT = b"popxl weights 2\n"


class _WeightsFile(Executable):
    """Records what a Session would send to the device."""

    def __init__(self, file: BinaryIO, numbers: Mapping[Buffer, int], replicas: int) -> None:
        self._file, self._numbers, self._replicas = file, numbers, replicas
        self.records = 0
        file.write(_WEIGHTS_FORMAT)

    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        self.write_shared(buffer, [replica], start, data)

    def write_shared(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        replicas = [ALL_REPLICAS] if len(replicas) == self._replicas else replicas
        header = (self._numbers[buffer], start * data.itemsize, data.nbytes, len(replicas), *replicas)
        self._file.writelines([struct.pack(f"<{len(header)}Q", *header), data.tobytes()])
        self.records += 1

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> NoReturn:
        raise TypeError("a file of weights is only written")

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> NoReturn:
        raise TypeError("a file of weights cannot run")


def write_project(
    folder: Path,
    program: Program,
    options: CompilationOptions,
    transfers: int,
    send_weights: Callable[[Executable], None],
) -> None:
    """Fill a folder that is new, empty or an earlier export. `send_weights` writes the variables to a device."""
    if folder.exists() and not (folder.is_dir() and (_is_export(folder) or _looks_empty(folder))):
        raise FileExistsError(f"{folder} exists, and is neither empty nor an earlier export. Choose another")
    project = generate(program, options)
    manifest = json.dumps(_manifest(transfers, program, project), indent=2)
    library = {**project.sources, **runtime_sources()}
    cmake = Template(runtime_file("CMakeLists.txt.in")).substitute(
        sources=" ".join(name for name in library if name.endswith(".cpp")),
        libraries=" ".join(project.libraries),
    )
    with replacing_files(folder) as drafts:
        # The manifest is first, so that whatever a kill leaves is still known for an export.
        drafts.new(folder / "manifest.json").write_text(manifest + "\n", encoding="utf-8")
        drafts.new(folder / "data" / "constants.bin").write_bytes(project.constants)
        with drafts.new(folder / "data" / "weights.bin").open("wb") as file:
            weights = _WeightsFile(file, project.storage, program.replicas)
            send_weights(weights)
            if program.noise_key is not None:
                key = run_key(program.numerics.seed, 0)
                weights.write_shared(program.noise_key, range(program.replicas), 0, key)
        files = {
            **library,
            **{name: runtime_file(name) for name in ("run.cpp", "README.md")},
            "sizes.h": _sizes(transfers, program, project, weights.records),
            "CMakeLists.txt": cmake,
        }
        for name, text in files.items():
            drafts.new(folder / name).write_text(text, encoding="utf-8")
        for path in folder.iterdir():
            if re.fullmatch(rf"graphs_\d+\.cpp|{re.escape(CODELETS)}", path.name) and path.name not in files:
                drafts.remove(path)


def _looks_empty(folder: Path) -> bool:
    """An export cannot harm the hidden files of git or of a file manager. One that failed may have left `data/`."""
    return all(
        path.name.startswith(".") or (path.name == "data" and path.is_dir() and _looks_empty(path))
        for path in folder.iterdir()
    )


def _is_export(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.get("format") == _FORMAT["format"]


def _manifest(transfers: int, program: Program, project: Project) -> dict[str, Any]:
    def entry(name: str | None, t: Stream | Buffer) -> dict[str, Any]:
        return {"name": name, "dtype": t.dtype.name, "shape": t.shape}

    return {
        **_FORMAT,
        "ipus_per_replica": ipus_per_replica(program),
        "replicas": program.replicas,
        "transfers": transfers,
        "inputs": [entry(stream.tensor_id, stream) for stream in program.inputs],
        "outputs": [entry(stream.tensor_id, stream) for stream in program.outputs],
        "storage": [
            {**entry(None if b.tensor is None else b.tensor.name, b), "remote": b.role == "remote"}
            for b in project.storage
        ],
        "host_calls": [str(call.instruction.origin) for call in project.host_calls],
    }


def _sizes(transfers: int, program: Program, project: Project, weight_records: int) -> str:
    def files(streams: Sequence[Stream]) -> str:
        return cpp.braces(transfers * program.replicas * nbytes_of(s.spec) for s in streams)

    calls = cpp.braces(cpp.quoted(cpp.describe(call.instruction.origin)) for call in project.host_calls)
    options = [cpp.exact(word) for pair in program.options.engineOptions.items() for word in pair]
    return (
        "// Generated by popxl: what run.cpp needs to know.\n#pragma once\n\n#include <cstddef>\n#include <vector>\n\n"
        f"constexpr std::size_t kTransfers = {transfers};\n"
        f"constexpr std::size_t kWeightRecords = {weight_records};\n"
        f"const std::vector<std::size_t> kInputBytes = {files(program.inputs)};\n"
        f"const std::vector<std::size_t> kOutputBytes = {files(program.outputs)};\n"
        f"const std::vector<const char *> kHostCalls = {calls};\n"
        f"const char *const kEngineOptions[] = {cpp.braces([*options, 'nullptr'])};\n"
    )
