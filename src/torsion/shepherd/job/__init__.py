"""Running a job's script on this node, from the prologue to the epilogue."""
