"""What a checkpoint says about generating with it: its settings, and the format of its chat template."""
