"""Names of files for names of variables, which may be any text."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from urllib.parse import unquote

_LONGEST_STEM = 255 - len(".npz")  # bytes, on most file systems


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def escaped(name: str) -> str:
    """Letters, digits, `_`, `-` and any dot but a leading one stay. The rest is percent-encoded, as in a URL."""
    return re.sub(r"^\.|[^\w.-]", lambda found: "".join(f"%{byte:02X}" for byte in _encoded(found[0])), name)


def unescaped(text: str) -> str:
    """Undoes `escaped`."""
    try:
        return unquote(text, errors="surrogatepass")
    except UnicodeDecodeError:  # another program named the file
        return text


def hashed(name: str) -> str:
    """The start of the escaped name, `~` and a digest of all of it."""
    start = escaped(name).encode()[:100].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(_encoded(name)).hexdigest()[:16]}"


def is_stem(text: str) -> bool:
    """Whether it names a file of the folder itself, once it has a suffix."""
    return 0 < len(_encoded(text)) <= _LONGEST_STEM and not re.search("[/\0\ud800-\udfff]", text)


def folded(file_name: str) -> str:
    """Names with the same result are one file on some systems."""
    return unicodedata.normalize("NFD", file_name).casefold()
