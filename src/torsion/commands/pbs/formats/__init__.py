"""The layouts in which qstat prints jobs, queues and the server.

They match TORQUE's to the column, because programs parse them. The server sends each job as a row
of fields joined by NUL characters; `torsion.protocol.replies.JobPage` lists the fields.
"""
