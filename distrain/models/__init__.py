"""Stock transformers models: finding, reading, adapting, quantizing and exporting them."""
