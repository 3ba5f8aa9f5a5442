"""The `torsion` command.

`subcommands` lists every subcommand with its options, and says how to add one. Each subcommand's
code is in the module of its name. `service` and `support` hold what several subcommands share.
"""


def run() -> None:
    """Runs the command. Like every command, it can be started as `torsion.commands.NAME.run`."""
    from torsion.commands.torsion import main

    main.run()
