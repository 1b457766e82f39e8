"""Maturin's build backend, which first lays the command, libnccl and the headers out in the package.

Maturin builds one library. The rest comes from `cargo xtask dist`, to which the setting `dist-args` passes arguments.
"""

import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    get_requires_for_build_editable,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "UnsupportedOperation",
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

PACKAGE = Path(__file__).resolve().parents[1] / "weftline"

Settings = dict[str, Any] | None


class UnsupportedOperation(Exception):
    """What PEP 517 has a backend raise when it cannot make a source distribution."""


def lay_out(settings: Settings) -> None:
    if shutil.which("cargo") is None:
        raise SystemExit("Building Weftline needs Rust, and there is no cargo on PATH. A built wheel needs none.")
    arguments = shlex.split((settings or {}).get("dist-args", ""))
    subprocess.run(["cargo", "xtask", "dist", *arguments, PACKAGE], cwd=PACKAGE.parent, check=True)
    # A wheel cannot hold a symbolic link. This linker script does the same for `-lnccl`.
    link = PACKAGE / "lib/libnccl.so"
    link.unlink()
    link.write_text("INPUT(libnccl.so.2)\n")


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    lay_out(config_settings)
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    lay_out(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    raise UnsupportedOperation("Weftline builds from its whole repository. Ask for a wheel: pip wheel ./python")
