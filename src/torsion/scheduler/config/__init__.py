"""The policy's settings: Maui's language for them, and what they come to."""
