"""The `torsion` command. `main` defines its options, and each subcommand has a module."""


def run() -> None:
    """Runs the command. Like every command, it can be started as `torsion.commands.NAME.run`."""
    from torsion.commands.torsion import main

    main.run()
