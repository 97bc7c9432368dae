"""Finding the box that a phrase means."""
