"""Run, checkpoint and corpus files."""
