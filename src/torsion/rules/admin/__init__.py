"""The rules for admins' requests: qmgr, the scheduler's policy, tokens, import and restore."""
