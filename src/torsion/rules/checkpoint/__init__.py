"""The rules for taking checkpoints, keeping their images and restarting from them."""
