"""Caption metrics, equal to pycocoevalcap's without needing Java."""
