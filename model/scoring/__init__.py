"""The likelihood of a new image, or of a window of a scene."""
