"""Taking backups of the store, and keeping revocations in force across a restore."""
