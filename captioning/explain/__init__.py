"""What a captioner attended to for each word: as data, and as a page."""
