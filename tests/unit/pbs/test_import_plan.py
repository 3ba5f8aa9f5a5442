"""The settings that a TORQUE site's files come to."""

import pytest

from torsion.pbs.migration import import_plan
from torsion.pbs.migration.site_files import DUMP, MOM_CONFIG, NODES


def imported(**texts):
    """Returns the settings and the remarks that these files come to."""
    kinds = {"dump": DUMP, "nodes": NODES, "mom": MOM_CONFIG}
    plan = import_plan.plan({kinds[name]: [(text, name)] for name, text in texts.items()})
    settings = [" ".join(parts) for _, command in plan.steps for parts in command.assignments]
    return settings, [remark for _, remark in plan.remarks]


@pytest.mark.parametrize(
    ("config", "interval_s"),
    [
        ("$node_check_interval 5 jobstart jobend", 225),
        ("$node_check_interval 5,jobstart,jobend", 225),
        ("$node_check_interval 5, jobstart\n$node_check_on_job_end 1\n$status_update_time 10", 50),
    ],
)
def test_a_nodes_checks_keep_their_interval_and_their_moments(config, interval_s):
    settings = [f"node_check_interval = {interval_s}"]
    settings += ["node_check_at = jobstart", "node_check_at += jobend"]
    assert imported(mom=config)[0] == settings


def test_output_is_written_in_place_only_if_it_was_at_the_site():
    assert imported(mom="$spool_as_final_name true") == (["spool_as_final_name = true"], [])
    settings, (remark,) = imported(mom="$nospool_dir_list /home,/scratch")
    assert settings == [] and "set spool_dir" in remark


def test_an_import_leaves_login_shell_alone_unless_the_site_set_it():
    assert imported(dump="create queue batch")[0] == ["query_other_jobs = False"]
    assert imported(mom="$source_login_batch false")[0] == ["login_shell = never"]


@pytest.mark.parametrize(
    ("setting", "slots"),
    [
        ("auto_node_np = False", ["np = 1"]),
        ("auto_node_np = True", []),
        ("np_default = 8", ["np = 8"]),
    ],
)
def test_a_node_without_np_has_the_slots_that_it_had(setting, slots):
    settings, _ = imported(dump=f"set server {setting}", nodes="n1 properties=a,b c")
    assert settings == [*slots, "properties = a,b,c"]
