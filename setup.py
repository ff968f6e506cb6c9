"""Builds the native libraries with CMake. The package's description is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
PACKAGE = "jacobiconv_fast"


class BuildWithCMake(build_ext):
    def run(self) -> None:
        destination = (ROOT if self.inplace else Path(self.build_lib).resolve()) / PACKAGE
        options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # --fresh, because an isolated build leaves the path of a deleted Ninja in the cache.
        for arguments in (
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *options],
            ["--build", self.build_temp],
            ["--install", self.build_temp, "--prefix", str(destination)],
        ):
            if subprocess.run(["cmake", *arguments], check=False).returncode:
                sys.exit("error: the kernels did not build; the cause is printed above")
        self.copy_startup_files()

    def copy_startup_files(self) -> None:
        """Put the files that install the PyG hook at the root of the wheel."""
        # An editable wheel discards `build_lib`, and is assembled in `install_lib`.
        install = self.get_finalized_command("install")
        wheel_root = install.install_lib if self.editable_mode else self.build_lib
        self.mkpath(wheel_root)
        for suffix in ("start", "pth"):
            self.copy_file(str(ROOT / PACKAGE / "_compat" / f"{PACKAGE}.{suffix}"), wheel_root)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"{PACKAGE}.kernels", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
