"""How Espalier is installed: where its presets and examples are, and which command adds a package beside it."""

import shlex
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "espalier-runner"
_PACKAGE = Path(__file__).parents[1]


def bundled_folder(name: str) -> Path:
    """Return `conf` or `examples`, which a wheel has inside the package and a checkout has beside it."""
    if (_PACKAGE / name).is_dir():
        return _PACKAGE / name
    return _PACKAGE.parent / name


def find_program(name: str) -> str | None:
    """Return a program's path, or None. An extra's programs are found even if this environment is not activated."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def extra_command(extra: str) -> str:
    """Return a shell command that installs one of Espalier's extras into this environment, from any folder.

    The installed release satisfies the requirement, so its wheel or git URL is not needed again, and it is not
    replaced. Naming Espalier, and not just the extra's packages, keeps torch and transformers within its ranges.
    """
    checkout = _PACKAGE.parent
    if bundled_folder("conf").parent == checkout:
        return install_command("--editable", f"{checkout}[{extra}]")
    return install_command(f"{DISTRIBUTION}[{extra}]=={metadata.version(DISTRIBUTION)}")


def install_command(*arguments: str) -> str:
    """Return a shell command that installs packages for this interpreter, with the tool that installed Espalier.

    The interpreter is named because the `pip` on the user's PATH may belong to another environment.
    """
    if _installer_of(DISTRIBUTION) == "uv":
        words = ["uv", "pip", "install", "--python", sys.executable]
    elif _installer_of("pip"):  # not find_spec, after which setuptools can no longer be imported
        words = [sys.executable, "-m", "pip", "install"]
    else:
        words = ["pip", "--python", sys.executable, "install"]
    return shlex.join([*words, *arguments])


def _installer_of(distribution: str) -> str:
    """Return the name of the tool that installed a package, or an empty string if it is not installed."""
    try:
        return (metadata.distribution(distribution).read_text("INSTALLER") or "").strip()
    except metadata.PackageNotFoundError:
        return ""
