"""Adds the packages that the client imports to its distribution."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SiblingPackages(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        for folder, package in (("graph", "fnmesh_graph"), ("protos", "fnmesh_protos")):
            # A source distribution holds them already; in a checkout they lie outside this folder.
            if not (root / package).exists():
                build_data["force_include"][str(root.parent / folder / package)] = package
