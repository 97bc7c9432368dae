"""The one exception that stands for a user's mistake."""


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""
