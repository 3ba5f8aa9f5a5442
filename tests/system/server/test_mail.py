"""The mail that the server sends about jobs."""

from email import message_from_string, policy

from tests.support.shell import HOST, wait_until
from torsion.daemon.own_user import own_account

USER = own_account().user


def mails(cluster, count):
    return wait_until(lambda: len(found := cluster.mails()) >= count and found, f"{count} mails")


def test_mail_is_worded_as_torques(cluster):
    job = cluster.qsub("true", "-N", "ok", "-m", "abe")
    begun, ended = mails(cluster, 2)
    assert begun.startswith(
        f"=== sendmail -f adm {USER}@{HOST}\nTo: {USER}@{HOST}\nSubject: PBS JOB {job}\n"
        "Precedence: bulk\n"
    )
    assert begun.endswith(
        f"\n\nPBS Job Id: {job}\nJob Name:   ok\nExec host:  {HOST}/0\nBegun execution\n"
        f"Error_Path: {HOST}:{cluster.work}/ok.e0\nOutput_Path: {HOST}:{cluster.work}/ok.o0\n"
    )
    assert "\nExecution terminated\nExit_status=0\nresources_used.cput=00:00:00\n" in ended


def test_each_mail_point_brings_its_mail_and_no_other(cluster):
    cluster.qmgr("set server mail_subject_fmt = '%j %r', kill_delay = 0")
    for name, script, *words in (
        ("quiet", "exit 1"),
        ("never", "sleep 99", "-m", "n", "-l", "walltime=1"),
        ("fine", "true", "-m", "f"),
        ("failed", "exit 1", "-m", "f"),
        ("late", "sleep 99", "-l", "walltime=1"),
        ("orphan", "true", "-W", "depend=afterok:0"),
        ("whole", "true", "-m", "be", "-t", "1-3"),
        ("each", "true", "-m", "ej", "-t", "1-2%1"),
    ):
        cluster.wait_for(cluster.qsub(script, "-N", name, *words))
    subjects = [
        message_from_string(mail.partition("\n")[2])["Subject"] for mail in mails(cluster, 7)
    ]
    assert subjects == [
        "failed ended",
        "late aborted",
        "orphan aborted",
        "whole begun",
        "whole ended",
        "each-1 ended",
        "each-2 ended",
    ]


def test_users_text_stays_text_in_headers(cluster):
    cluster.qmgr("set server mail_subject_fmt = '%j\\nBcc: %w', mail_domain = example.org")
    directory = cluster.work / "a\nBcc: b@example.org"
    directory.mkdir()
    cluster.qsub("true", "-N", "caf\u00e9", "-m", "e", "-M", "ann,bob@example.com", "-w", directory)
    command, _, text = mails(cluster, 1)[0].partition("\n")
    message = message_from_string(text, policy=policy.default)
    assert command == "=== sendmail -f adm ann@example.org bob@example.com"
    assert "Bcc" not in message
    assert message["Subject"].startswith("caf\u00e9 Bcc: ")


def test_a_hung_sendmail_holds_up_nothing_and_its_mail_outlives_the_server(cluster):
    program = cluster.work / "hung"
    program.write_text(f"#!/bin/sh\necho $$ > {cluster.work}/mailer\nexec sleep 600\n")
    program.chmod(0o755)
    cluster.qmgr(f"set server sendmail_path = {program}")
    first = cluster.qsub("true", "-m", "e")
    cluster.process_in("mailer")
    second = cluster.qsub("true", "-m", "e", "-W", "block=true")
    cluster.qmgr("unset server sendmail_path")
    cluster.kill("pbs_server")
    cluster.up()
    assert [
        f"PBS JOB {job}" in mail
        for job, mail in zip((first, second), mails(cluster, 2), strict=True)
    ] == [True, True]


def test_mail_that_cannot_be_sent_is_warned_about_or_logged(cluster):
    cluster.qmgr("set server sendmail_path = /bin/false")
    job = cluster.qsub("true", "-m", "e")
    wait_until(lambda: f"no mail about {job}: sendmail exited with 1" in cluster.server_log())
    cluster.qmgr("set server mail_domain = never")
    assert "no mail will be sent" in cluster.run("qsub", "-m", "e", stdin="true").stderr


def test_odd_addresses_and_names_are_refused_or_sent_as_they_stand(cluster):
    cluster.qmgr("set server mail_subject_fmt = %j")
    for address in ("a@", "@", "a@b@c"):
        assert "not a mail address" in cluster.run("qsub", "-M", address, stdin="true").stderr
    encoded = "=?utf-8?q?a=0ABcc=3A_b?="
    cluster.qsub("true", "-N", encoded, "-m", "e", "-M", f"{encoded}@x,a@[x,zo\u00eb@example.org")
    text = mails(cluster, 1)[0].partition("\n")[2]
    assert text.startswith(f"To: {encoded}@x,\n a@[x,\n zo\u00eb@example.org\nSubject: ")
    assert message_from_string(text, policy=policy.default)["Subject"] == encoded
