"""A report for bug reports."""

from __future__ import annotations

import platform
from importlib import metadata

from ._core.device.gpu import runtime
from ._version import __version__


def show_versions() -> None:
    """Print the libraries' versions, the card and driver, and why the GPU is unusable if it is."""
    lines = {"gpuknn": __version__, "python": platform.python_version()}
    lines["platform"] = platform.platform()
    for package in ("scikit-learn", "numpy", "scipy"):
        try:
            lines[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            lines[package] = "not installed"
    cupy = (f"{package} {metadata.version(package)}" for package in runtime.cupy_packages())
    lines["CuPy"] = ", ".join(cupy) or "not installed"
    try:
        native = runtime.import_native()
        lines["compiled for"] = native.compiled_architectures()
        lines["compiled with"] = _release(native.toolkit_version())
        driver = native.driver_version()
        lines["driver"] = f"for {_release(driver)}" if driver else "none"
        card = runtime.open_runtime(None).card
        major, minor = card.capability
        lines["GPU"] = f"{card.name} (sm_{major}{minor}, {card.multiprocessors} multiprocessors)"
        lines["tile loop"] = "wgmma" if card.wgmma else "mma.sync"
    except RuntimeError as error:
        lines["GPU"] = f"unusable: {error}"
    for name, value in lines.items():
        print(f"{name:>13}: {value}")


def _release(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"
