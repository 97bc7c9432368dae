"""Other papers' models, one a file. Each is a plug-in that needs no ``--plugin``."""
