"""Stock transformers models: finding them, building them a layer at a time, and making them fast."""
