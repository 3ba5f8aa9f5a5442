"""Reading a TORQUE site's configuration files for `torsion import`."""
