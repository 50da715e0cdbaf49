"""From the settings of Trainer, TRL, Firefly, Axolotl or LLaMA-Factory to a Python recipe."""
