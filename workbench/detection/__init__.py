"""Detection, which finds boxes around the objects in cluttered photos."""
