"""One file a move. `docs/architecture.md` shows how to add one."""
