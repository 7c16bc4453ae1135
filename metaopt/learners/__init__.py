"""Few-shot methods that adapt no weights."""
