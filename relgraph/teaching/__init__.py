"""Teaching the starters a user's own names and predicates, from a handful of photos."""
