"""Turning a script and its options into the message that submits or alters a job."""
