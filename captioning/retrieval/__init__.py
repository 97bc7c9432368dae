"""CEDAR: finding photos by sentence, and sentences by photo."""
