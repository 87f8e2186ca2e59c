"""Installing packages from conda-forge. The setup script imports this file standalone, under Python 3.9 or newer."""

import asyncio
import tempfile
from pathlib import Path

import rattler


def install(packages: list[str], prefix: Path) -> None:
    """Install `packages` and their dependencies into the environment `prefix`."""
    prefix.mkdir(parents=True, exist_ok=True)
    # Downloads go to a temporary sibling of `prefix`, since the home directory may be read-only.
    with tempfile.TemporaryDirectory(dir=prefix.parent) as downloads:
        asyncio.run(_install(packages, prefix, Path(downloads)))


async def _install(packages: list[str], prefix: Path, downloads: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads / "lists"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
