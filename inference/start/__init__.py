"""Where chains start: at the best mode that a search finds, or else at rough assignments."""
