"""What ``tools/experiments.py`` runs. Private: ``docs/experiments.md`` describes the command."""
