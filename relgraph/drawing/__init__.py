"""Showing a scene graph to people."""
