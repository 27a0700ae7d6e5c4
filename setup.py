"""Finds the packages; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

backends = find_packages("backends")
setup(
    packages=find_packages(include=["slimerl", "slimerl.*"]) + backends,
    package_dir={"slimerl": "slimerl"} | {name: f"backends/{name}" for name in backends if "." not in name},
)
