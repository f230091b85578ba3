"""The command line. Each command parses, calls one public function, and prints."""

from edgesod.cli.commands import main

__all__ = ["main"]
