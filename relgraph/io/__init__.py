"""The region store, readers of outside formats, and exports."""
