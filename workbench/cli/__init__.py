"""The `sharedparts` command."""

from sharedparts.cli.commands import main

__all__ = ["main"]
