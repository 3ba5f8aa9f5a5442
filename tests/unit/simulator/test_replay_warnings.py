"""What `torsion simulate` says about a policy that it cannot follow."""


def test_a_replay_warns_that_it_does_not_preempt(site):
    (site.work / "log.swf").write_text("1 0 0 100 3 -1 -1 3 200 -1 1 1 1 -1 1 -1 -1 -1\n")
    (site.work / "maui.cfg").write_text("QOSCFG[a] QFLAGS=PREEMPTOR\nQOSCFG[b] QFLAGS=PREEMPTEE\n")
    result = site.run("torsion", "simulate", "log.swf", "--procs", "4", "--policy", "maui.cfg")
    assert result.returncode == 0 and "would preempt jobs, but a replay does not" in result.stderr
