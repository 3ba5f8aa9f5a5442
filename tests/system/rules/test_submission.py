"""What a submitted script sees when it runs."""

from tests.support.shell import HOST, number_of


def test_a_node_that_is_down_still_decides_what_is_feasible(cluster):
    cluster.kill("pbs_mom")
    assert cluster.run("qsub", "-l", "ncpus=5", stdin="true").returncode == 190
    job = cluster.qsub("true", "-l", "ncpus=4", "-h")
    assert cluster.states(job) == "H"


def test_the_script_is_copied_at_submission(cluster):
    script = cluster.work / "my job.sh"
    script.write_text("echo first\n")
    job = cluster.ok("qsub", "-h", script.name).strip()
    script.write_text("echo second\n")
    cluster.ok("qrls", job)
    cluster.wait_for(job)
    assert (cluster.work / f"my_job.sh.o{number_of(job)}").read_text() == "first\n"


def test_a_script_from_windows_runs_with_a_notice(cluster):
    script = "\ufeff#!/bin/sh\r\n#PBS \u2013N windows\r\necho café\r\n"
    (cluster.work / "w.sh").write_bytes(script.encode())
    result = cluster.run("qsub", "-W", "block=true", "w.sh")
    assert (result.returncode, result.stdout) == (0, f"0.{HOST}\n")
    assert "line ends" in result.stderr
    assert (cluster.work / "windows.o0").read_text() == "café\n"


def test_a_size_on_the_command_line_replaces_the_scripts(cluster):
    assert cluster.output_of("#PBS -l nodes=1:ppn=2\necho $PBS_NP", "-l", "ncpus=3") == "3\n"


def test_a_variable_keeps_its_quotes_across_commas(cluster):
    assert cluster.output_of('echo "$JSON"', "-v", 'JSON={"a":1,"b":2}') == '{"a":1,"b":2}\n'


def test_an_options_value_is_not_taken_for_a_call_for_help(cluster):
    assert cluster.output_of('#!/bin/sh\necho "$1"', "-F", "--version") == "--version\n"
    assert cluster.ok("qsub", "-N", "x", "--help").startswith("usage: ")


def test_a_scripts_argument_loses_its_quotes_though_it_holds_a_comma(cluster):
    script = "#!/bin/sh\n#PBS -F '--columns=\"a,b\" #2'\nprintf '<%s>' \"$@\""
    assert cluster.output_of(script) == "<--columns=a,b><#2>"
