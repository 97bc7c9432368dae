"""Other tools' region features: one reader per format, and their import into a store."""
