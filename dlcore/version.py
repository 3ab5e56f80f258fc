"""The release, which setup.cfg reads too."""

__version__ = "0.2.0.dev0"
