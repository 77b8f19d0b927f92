"""The moves, a file each. docs/architecture.md shows how to add one."""
