"""The checks of check_install.sh. They run on the Python of the environment under test."""

import importlib
import pkgutil
import re
import subprocess
import sys
import sysconfig
import tarfile
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ["popxl", "popxl_addons", "popart", "poptorch", "popdist"]
MAY_NEED_AN_EXTRA = ("popxl.importers.", "popart.", "poptorch", "popdist.poptorch")
MOST_MEGABYTES = 400


def tracked(*folders: str) -> set[str]:
    """The checkout's files that git knows."""
    listing = subprocess.check_output(["git", "ls-files", "-z", *folders], cwd=CHECKOUT, text=True)
    return set(filter(None, listing.split("\0")))


def require_same(what: str, found: set[str], expected: set[str]) -> None:
    """Exit with the differences, if there are any."""
    if found != expected:
        sys.exit(f"{what} lacks {sorted(expected - found)}, and should not hold {sorted(found - expected)}")


def sdist(path: str) -> None:
    """The sdist holds the tracked files and nothing else."""
    with tarfile.open(path) as archive:
        found = {member.name.partition("/")[2] for member in archive if member.isfile()}
    expected = {name for name in tracked() if not name.startswith((".ci/", ".github/"))}
    require_same("The sdist", found, expected | {"PKG-INFO"})


def files() -> None:
    """Every source file is installed, with the templates, type information and engine."""
    found = {str(path) for path in metadata.files("popxl") or () if path.parts[0] != ".."}
    found = {name for name in found if ".dist-info/" not in name and not name.endswith(".pyc")}
    expected = tracked(*PACKAGES)
    expected |= {f"{package}/py.typed" for package in PACKAGES}
    expected |= {"_popxl_engine" + sysconfig.get_config_var("EXT_SUFFIX"), "popxl_cppimport.pth"}
    require_same("The installed package", found, expected)


def core() -> None:
    """Without an extra, every module can be imported but those that read or write models."""

    def import_all(name: str) -> None:
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            if name.startswith(MAY_NEED_AN_EXTRA) and re.search("onnx|torch|google", str(error)):
                return
            raise
        for child in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}."):
            if not child.name.endswith("__main__"):
                import_all(child.name)

    for package in PACKAGES:
        import_all(package)


def size() -> None:
    """The demo brings nothing large with it."""
    installed = Path(sysconfig.get_path("platlib")).rglob("*")
    megabytes = sum(path.stat().st_size for path in installed if path.is_file()) // 10**6
    print(f"The environment takes {megabytes} MB.")
    if megabytes > MOST_MEGABYTES:
        sys.exit(f"That is over {MOST_MEGABYTES} MB. Has the `examples` extra gained a large dependency?")


if __name__ == "__main__":
    {"sdist": sdist, "files": files, "core": core, "size": size}[sys.argv[1]](*sys.argv[2:])
