"""The studio: a page on which to correct a photo's graph, and watch its caption follow."""
