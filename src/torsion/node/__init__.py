"""pbs_mom, the node daemon: a pure state machine, and the I/O around it."""
