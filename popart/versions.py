"""The versions that programs ask for."""

import hashlib

import popxl

defaultAiOnnxOpset = 10
defaultAiGraphcoreOpset = 1


def versionNumber() -> tuple[int, int, int]:
    """The version of PopART whose API this is."""
    return 3, 4, 0


def versionString() -> str:
    """The version of the API, and that of popxl."""
    return f"{'.'.join(map(str, versionNumber()))} (popxl {popxl.__version__})"


def packageHash() -> str:
    """Ten hexadecimal digits that differ between releases of popxl."""
    return hashlib.sha256(versionString().encode()).hexdigest()[:10]
