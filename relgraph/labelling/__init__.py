"""Giving stored graphs their edges."""
