"""Tests of accounting and mail, which both follow the history through a stored cursor."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.support.rig import Rig
from torsion.daemon.logs import DailyLog
from torsion.server import sendmail
from torsion.server.accounting import Accounting
from torsion.server.mailer import Mailer
from torsion.store.interface import StoreDamaged

DAY = 24 * 3600


@pytest.fixture
def rig():
    return Rig([4])


def fake_pipeline(rig):
    def save_cursor(name, cursor):
        rig.engine.save_cursor(name, cursor)
        rig.commit()
        return True

    return SimpleNamespace(
        store=rig.store, engine=rig.engine, now=lambda: rig.now, save_cursor=save_cursor
    )


def new_accounting(rig, directory):
    """Starts accounting as a new server would, and writes all that is due."""
    log = DailyLog(str(directory / "server_logs"), "pbs_server")
    accounting = Accounting(fake_pipeline(rig), str(directory / "accounting"), log, "")
    while accounting.catch_up():
        pass
    return accounting


def queued_by_day(directory):
    return {
        path.name: [line.split(";")[2] for line in path.read_text().splitlines() if ";Q;" in line]
        for path in (directory / "accounting").iterdir()
    }


def damage(rig, number, method, monkeypatch):
    """Makes one of the store's methods fail whenever it is asked for this job."""
    read = getattr(rig.store, method)

    def failing(wanted):
        if wanted == number or (not isinstance(wanted, int) and number in wanted):
            raise StoreDamaged("a page is damaged")
        return read(wanted)

    monkeypatch.setattr(rig.store, method, failing)


def test_each_record_is_in_its_own_days_file_once_whatever_the_clock_did(rig, tmp_path):
    expected = {}
    for step_days, saves in ((0, False), (100, True), (-100, False), (-50, False), (50, True)):
        rig.now = rig.now._replace(wall=rig.now.wall + step_days * DAY + 1)
        day = time.strftime("%Y%m%d", time.localtime(rig.now.wall))
        expected.setdefault(day, []).append(f"{rig.submit('low')}.head")
        # Each round stands for a server that starts after a crash.
        accounting = new_accounting(rig, tmp_path)
        if saves:
            asyncio.run(accounting.save_cursor())
        assert queued_by_day(tmp_path) == expected


def test_accounting_skips_a_damaged_job(rig, tmp_path, monkeypatch, caplog):
    for _ in range(3):
        rig.submit("low")
    damage(rig, 1, "are_arrays", monkeypatch)
    new_accounting(rig, tmp_path)
    assert list(queued_by_day(tmp_path).values()) == [["0.head", "2.head"]]
    assert "job 1 are incomplete" in caplog.text


class Mail:
    """A mailer on the rig, with a fake sendmail that defers the mail of some users."""

    def __init__(self, rig, monkeypatch):
        self.rig = rig
        self.deferring = set()
        self.sent = []
        self.tries = 0
        monkeypatch.setattr(sendmail, "find", lambda: "sendmail")
        monkeypatch.setattr(sendmail, "run", self._send)
        self.restart()

    def restart(self):
        self.mailer = Mailer(fake_pipeline(self.rig))

    def run_job(self, user):
        self.rig.submit("low", user=user, mail_points="b")
        self.wait(0)

    def wait(self, seconds):
        self.rig.wait(seconds)
        asyncio.run(self.mailer.send_new())
        asyncio.run(self.mailer.send_deferred())

    async def _send(self, command, message):
        self.tries += 1
        user = command[-1].partition("@")[0]
        if user in self.deferring:
            raise sendmail.MailDeferred("sendmail exited with 75 try later")
        self.sent.append(user)


@pytest.fixture
def mail(rig, monkeypatch):
    return Mail(rig, monkeypatch)


def test_deferred_mail_holds_up_no_other_mail_and_outlasts_days_and_restarts(mail):
    mail.deferring = {"ada"}
    for user in ("ada", "bob"):
        mail.run_job(user)
    assert mail.sent == ["bob"]
    for _ in range(60):
        mail.wait(1)
    assert mail.tries == 2 + 4
    mail.restart()
    mail.wait(3 * DAY)
    assert mail.mailer.first_needed() == mail.rig.store.mail_due(0, 1)[0][0]
    mail.deferring = set()
    mail.wait(600)
    mail.restart()
    mail.wait(600)
    assert mail.sent == ["bob", "ada"] and mail.mailer.first_needed() is None


def test_mail_that_stays_deferred_is_given_up_with_a_reason(mail, caplog):
    mail.deferring = {"ada"}
    mail.run_job("ada")
    mail.wait(4 * DAY + 1)
    assert mail.mailer.first_needed() is None and "more than 4 days old" in caplog.text


def test_mail_skips_a_damaged_job(mail, rig, monkeypatch, caplog):
    rig.submit("low", mail_points="b")
    assert mail.mailer.first_needed() is not None
    damage(rig, 0, "job", monkeypatch)
    mail.run_job("bob")
    assert mail.sent == ["bob"] and "no mail about job 0: a page is damaged" in caplog.text
