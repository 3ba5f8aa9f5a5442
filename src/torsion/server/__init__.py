"""The server daemon, pbs_server, which does the I/O around the rules in `torsion.rules`.

`main.py` opens the store, and `leader.py` puts the parts together. A job that is submitted passes
through these modules:

1. `net/client_connections.py` reads the request from the socket.
2. `net/request_dispatch.py` finds out who sent the request, and gives it to the pipeline.
3. `commit/request_intake.py` checks that the request is not a repeat, and passes it to the rules.
   The rules add the job and the reply to the open batch.
4. `commit/pipeline.py` closes the batch, which runs the scheduler, and commits the batch.
5. `leader.py` performs the batch's effects, which include the reply and any start order.
6. `net/send_orders.py` checks the owner's account, and `net/node_connections.py` sends the order.

The node's reports come back through `net/node_connections.py`, and are committed in the same way.
Requests that change nothing are answered by `queries/`. `accounting.py` and `mailer.py` read the
committed history afterwards.
"""
