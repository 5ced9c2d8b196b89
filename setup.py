"""The folders baselines/ and configs/ install under names that begin with esopt. pyproject.toml has the rest."""

from setuptools import find_packages, setup

FOLDERS = {"esopt": "esopt", "esopt_baselines": "baselines", "esopt_configs": "configs"}

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))],
)
