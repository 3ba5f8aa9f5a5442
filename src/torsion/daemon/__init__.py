"""What pbs_server and pbs_mom share: the state directory, pid lock, log and start-up."""
