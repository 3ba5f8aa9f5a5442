"""What `torsion why` says about a job that waits."""

from tests.support.scheduling import submit
from tests.support.shell import HOST


def why(site, job_id):
    return site.ok("torsion", "why", job_id)


def test_why_tells_what_would_start_each_waiting_job(site):
    running = submit(site, 4)
    cases = {
        ("-h",): ("it has a user hold", "`qrls 1."),
        ("-W", f"depend=afterok:{running}"): (running, "-W depend="),
        ("-a", "209901010000"): ("is waiting", "qalter -a"),
        ("-l", "walltime=5:00"): ("its start is reserved", "Nothing is wrong"),
        (): ("is queued", "qalter -l walltime="),
    }
    for words, wanted in cases.items():
        answer = why(site, site.qsub("true", *words))
        assert all(text in answer for text in wanted), answer
    assert f"is running on {HOST}, and has used" in why(site, running)
    for undo, change, advice in (
        (("qstart", "batch"), ("qstop", "batch"), "`qstart batch`"),
        (("pbsnodes", "-c", HOST), ("pbsnodes", "-o", HOST), f"`pbsnodes -c {HOST}`"),
    ):
        site.ok(*change)
        assert advice in why(site, "4")
        site.ok(*undo)
    site.ok("qdel", "1", running)
    assert "was ended before it could run" in why(site, "1")
    site.finished(running)
    assert "was ended while it ran" in why(site, running) and "root@" not in why(site, "3")
