"""Each subcommand of `torsion` has a module, which is imported only when that subcommand runs."""

import subprocess
import sys

import pytest

from torsion.commands.torsion import subcommands

PRINT_MODULES_AFTER_BUILDING_THE_PARSER = """
import sys
from torsion.commands.torsion import main
main.subcommands.build_parser()
print(*sys.modules)
"""


@pytest.mark.parametrize("name", subcommands.SUBCOMMANDS)
def test_a_subcommand_has_a_module_of_its_name(name):
    assert callable(subcommands.load_main(name))


def test_parsing_imports_no_subcommand_and_no_slow_library():
    program = [sys.executable, "-c", PRINT_MODULES_AFTER_BUILDING_THE_PARSER]
    imported = set(subprocess.check_output(program, text=True).split())
    modules = {subcommands.load_main(name).__module__ for name in subcommands.SUBCOMMANDS}
    assert imported.isdisjoint(modules)
    assert imported.isdisjoint({"asyncio", "cryptography", "msgspec", "psutil", "rich"})
