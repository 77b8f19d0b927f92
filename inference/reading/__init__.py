"""From a model function to its `Structure`."""
