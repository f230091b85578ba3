"""Compiling a graph to machine code for this CPU. docs/architecture.md has the outline."""
