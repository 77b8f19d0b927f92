"""What a run consists of: its settings, the identity of its model, and its results."""
