"""pbs_mom, the node daemon: a pure state machine, and the I/O around it.

A run passes through this package in these steps:

1. `main` receives the server's Start order, and gives it to `state_machine`.
2. The state machine records the run, and returns the order as an effect for `main` to perform.
3. `launch.launch_queue` takes a shepherd from `launch.shepherd_pool`, claims the run in a journal
   (`monitor.journals`), and sends the shepherd what `launch.launch_spec` has built.
4. `monitor.supervisor` turns the shepherd's reports into `events`, such as RunBegan and RunEnded.
5. The state machine answers each such event with an Update, which `main` sends to the server.
6. When the server has committed the run's end, it sends Forget, and the journal is discarded.
"""
