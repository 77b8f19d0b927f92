"""Small matrices, fast loops, random numbers and precision. Nothing here knows the model."""
