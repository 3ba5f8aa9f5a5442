from torsion.node.logins import REUSE_FOR_S, Applicant, LoginCache, Plan


def job(number, name="a", key="key"):
    return Applicant(key, number, name)


def after_logins(*logins):
    cache = LoginCache()
    for applicant, changes in logins:
        assert cache.plan(applicant, 0, 0) is Plan.LOG_IN
        cache.learn(applicant, changes, 0)
        cache.finished(applicant)
    return cache


def test_one_login_is_not_enough():
    assert after_logins((job(1), b"x")).plan(job(2), 0, 0) is Plan.LOG_IN


def test_two_that_agree_are_reused_for_a_while_by_the_same_kind_of_job():
    cache = after_logins((job(1), b"x"), (job(2), b"x"))
    assert cache.plan(job(3), 0, 1) == b"x"
    assert cache.plan(job(3, key="other"), 0, 1) is Plan.LOG_IN
    assert cache.plan(job(3, name="other"), 0, 1) is Plan.LOG_IN
    assert cache.plan(job(3), 9, REUSE_FOR_S + 1) is Plan.LOG_IN


def test_two_that_differ_are_not_reused():
    assert after_logins((job(1), b"x"), (job(2), b"y")).plan(job(3), 0, 0) is Plan.LOG_IN


def test_elements_vouch_only_for_their_own_array():
    cache = after_logins((job(1), b"x"), (job(1), b"x"))
    assert cache.plan(job(1), 0, 0) == b"x"
    assert cache.plan(job(2), 0, 0) is Plan.LOG_IN


def test_a_crowd_waits_for_the_first_two_but_not_for_ever():
    cache = LoginCache()
    assert [cache.plan(job(1), 0, 0) for _ in range(3)] == [Plan.LOG_IN, Plan.LOG_IN, Plan.WAIT]
    assert cache.plan(job(1), 10, 10) is Plan.LOG_IN
