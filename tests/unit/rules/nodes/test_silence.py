"""Nodes that fall silent: the timers, their pause, and what only an admin can settle."""

import pytest
from msgspec.structs import replace

from tests.support.operations import count_operations
from tests.support.rig import Rig
from torsion.model.clock import ClockJump
from torsion.model.run import OutputState
from torsion.model.settings import Hardware
from torsion.pbs import exit_status
from torsion.protocol import node_messages, requests
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.rules.events import Caller, NodeDisconnected, Now, Tick
from torsion.rules.explain import health_findings, pending_reason
from torsion.rules.nodes import node_state, silence

TIMEOUT_S = 600
STEP_S = 10
HIGH_PREEMPTS_LOW = ("CLASSCFG[high] JOBFLAGS=PREEMPTOR", "CLASSCFG[low] JOBFLAGS=PREEMPTEE")
ADMIN = Caller("ada", 1000, "lab", "head", manager=True, operator=True)


class Site(Rig):
    """A rig whose nodes can be cut off."""

    def __init__(self, nodes, *policy):
        self.cut = set()
        super().__init__(nodes, *policy)

    def cut_off(self, *names):
        self.cut.update(names)

    def reconnect(self, *names):
        self.cut.difference_update(names)
        for name in names:
            self.greet(name)
        self.wait(0)

    def greet(self, name):
        """Says hello on a new connection, even if the node is cut off."""
        number, node = self._names.index(name), self.cluster.nodes[name]
        self.engine.apply(NodeDisconnected(number, name), self.now)
        super().send_from_node(
            name, node_messages.Hello(PROTOCOL_VERSION, name, "boot", 1, node.record.hardware)
        )

    def run_for(self, seconds):
        for _ in range(seconds // STEP_S):
            self.wait(STEP_S)

    def start_on(self, nodes, walltime="0", queue="low", **fields):
        number = self.submit(queue, f"nodes={nodes},walltime={walltime}", **fields)
        assert self.states(number) == "R"
        return number

    def manage(self, verb, name, *assignments):
        self.ask(requests.Manage(verb, "node", [name], list(assignments)))

    def findings(self, subject):
        found = health_findings.general_findings(self.cluster, ADMIN)
        return [finding for finding in found if finding.subject == subject]

    def send_from_node(self, name, message):
        if name not in self.cut:
            super().send_from_node(name, message)

    def _handle_order(self, name, order):
        return name not in self.cut and super()._handle_order(name, order)


def assert_requeued_after(site, job, seconds):
    site.run_for(seconds - 2 * STEP_S)
    assert site.states(job) == "R"
    site.run_for(4 * STEP_S)
    assert site.states(job) == "Q"


@pytest.mark.parametrize("later_s", [60, 900, 7200])
def test_nodes_that_were_powered_off_earlier_do_not_delay_another_nodes_job(later_s):
    site = Site([1] * 6)
    job = site.start_on("n3", rerunnable=True)
    site.cut_off("n1", "n2")
    site.run_for(later_s)
    site.cut_off("n3")
    assert_requeued_after(site, job, TIMEOUT_S)


def test_the_pause_for_nodes_that_fell_silent_together_is_announced_and_bounded():
    site = Site([1] * 6)
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1", "n2")
    site.run_for(TIMEOUT_S)
    (alert,) = site.findings("network")
    assert "2 nodes are silent together" in alert.cause and "at most 00:20:00" in alert.cause
    assert_requeued_after(site, job, 2 * TIMEOUT_S)
    assert not site.findings("network")


def test_the_pause_is_longer_but_still_bounded_if_every_node_fell_silent():
    site = Site([1] * 3)
    job = site.start_on("n1", rerunnable=True)
    site.cut_off(*site.sizes)
    site.run_for(TIMEOUT_S)
    assert "at most 01:00:00" in site.findings("network")[0].cause
    assert_requeued_after(site, job, 6 * TIMEOUT_S)


def test_the_last_node_to_return_from_an_outage_gets_the_whole_timeout():
    site = Site([1] * 3)
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1", "n2", "n3")
    site.run_for(3000)
    site.reconnect("n2", "n3")
    assert_requeued_after(site, job, TIMEOUT_S - STEP_S)


def test_nodes_that_die_one_after_another_pause_nothing():
    site = Site([1] * 4)
    job = site.start_on("n1", rerunnable=True)
    for name in site.sizes:
        site.cut_off(name)
        site.run_for(60)
    assert not site.findings("network")
    assert_requeued_after(site, job, TIMEOUT_S - 240)


def test_nodes_that_flap_do_not_delay_a_dead_nodes_job():
    site = Site([1] * 4)
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1")
    site.run_for(60)
    for _ in range(6):
        site.cut_off("n2", "n3")
        site.run_for(90)
        site.reconnect("n2", "n3")
    site.run_for(STEP_S)
    assert site.states(job) == "Q"


@pytest.mark.parametrize("state", ["offline", "dead"])
def test_a_node_that_an_admin_has_taken_out_does_not_count_for_the_pause(state):
    site = Site([1] * 3)
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1", "n2")
    site.run_for(20)
    site.manage("set", "n2", ("state", "=", state))
    assert_requeued_after(site, job, TIMEOUT_S - STEP_S)


def test_a_pbs_mom_that_keeps_crashing_before_its_first_report_is_silent():
    site = Site([1, 1])
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1")
    for _ in range(TIMEOUT_S // STEP_S + 2):
        site.greet("n1")
        site.wait(STEP_S)
    assert site.states(job) == "Q"


@pytest.mark.parametrize(("dead", "timeouts"), [(["n1"], 1), (["n1", "n2"], 3)])
def test_restarts_of_the_server_reset_neither_the_timer_nor_the_pause(dead, timeouts):
    site = Site([1] * 4)
    job = site.start_on("n1", rerunnable=True)
    site.cut_off(*dead)
    uptime_s = 0
    while site.states(job) == "R":
        assert uptime_s < 1.5 * timeouts * TIMEOUT_S
        site.run_for(200)
        site.restart()
        uptime_s += 200
    assert uptime_s > timeouts * TIMEOUT_S


def test_nodes_that_were_long_dead_do_not_fall_silent_together_at_a_restart():
    site = Site([1] * 6)
    job = site.start_on("n3", rerunnable=True)
    site.cut_off("n1", "n2")
    site.run_for(8 * TIMEOUT_S)
    site.cut_off("n3")
    site.restart()
    assert_requeued_after(site, job, TIMEOUT_S)


def test_a_node_that_returned_while_the_server_was_down_has_time_to_say_so():
    site = Site([1, 1])
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1")
    site.run_for(TIMEOUT_S - STEP_S)
    record = site.cluster.nodes["n1"].record
    node_state.save(site.cluster, replace(record, silence_s=(TIMEOUT_S - STEP_S, 0)))
    site.commit()
    site.restart()
    site.run_for(30)
    site.reconnect("n1")
    site.cut_off("n1")
    site.restart()
    assert_requeued_after(site, job, TIMEOUT_S)


def test_the_time_for_which_the_server_stalled_does_not_count_as_silence():
    site = Site([1])
    job = site.start_on("n1", rerunnable=True)
    site.cut_off("n1")
    site.wait(3600)
    site.run_for(60)
    assert site.states(job) == "R"


def test_a_node_that_must_join_again_keeps_its_jobs_until_it_has():
    site = Site([1, 1])
    job = site.start_on("n1", "60", rerunnable=True)
    site.cut_off("n1")
    node_state.save(site.cluster, replace(site.cluster.nodes["n1"].record, must_rejoin=True))
    site.run_for(4 * TIMEOUT_S)
    assert "its node cannot answer until it joins again" in site.reason(job)
    node_state.save(
        site.cluster, replace(site.cluster.nodes["n1"].record, must_rejoin=False, hardware=None)
    )
    assert_requeued_after(site, job, TIMEOUT_S - 30)


def test_a_job_without_a_walltime_says_that_an_admin_must_decide():
    site = Site([4, 1])
    endless = site.start_on("n1")
    not_rerunnable = site.start_on("n1", rerunnable=False)
    array = site.submit("low", "nodes=n1,walltime=0", array="7")
    limited = site.start_on("n1", "10:00:00")
    site.cut_off("n1")
    site.manage("set", "n1", ("state", "=", "offline"))
    site.run_for(4 * TIMEOUT_S)
    expected = "it has no walltime, so it stays until n1 returns or an admin declares it dead"
    assert expected in site.reason(endless) and expected in site.reason(not_rerunnable)
    assert expected in pending_reason.about_elements(site.cluster, site.cluster.jobs[array])
    assert site.reason(limited).endswith("the job may still be running")
    (decision,) = [finding for finding in site.findings("n1") if finding.serious]
    assert "each of 3 jobs on it waits for an admin's decision" in decision.cause
    assert "`qmgr -c 'set node n1 state = dead'`" in decision.remedy
    site.manage("set", "n1", ("state", "=", "dead"))
    assert site.states(endless, not_rerunnable, array, limited) == "QCQQ"


def test_a_job_that_an_operator_suspended_waits_for_an_admin():
    site = Site([1, 1])
    job = site.start_on("n1", "60")
    site.signal("suspend", job)
    site.cut_off("n1")
    site.run_for(4 * TIMEOUT_S)
    assert site.states(job) == "S" and "an admin declares it dead" in site.reason(job)
    assert any("decision" in finding.cause for finding in site.findings("n1"))


@pytest.mark.parametrize(("rerunnable", "state"), [(None, "H"), (False, "C")])
@pytest.mark.parametrize("dead", ["n1", "n2"])
def test_a_preempted_job_is_not_suspended_for_ever_on_a_dead_node(rerunnable, state, dead):
    site = Site([1, 1], *HIGH_PREEMPTS_LOW, "PREEMPTPOLICY SUSPEND")
    job = site.start_on("n1+n2", "15:00", rerunnable=rerunnable)
    site.start_on(dead, queue="high")
    site.cut_off(dead)
    site.run_for(880)
    assert site.states(job) == "S"
    site.run_for(40)
    assert site.states(job) == state


@pytest.mark.parametrize("preempt_policy", ["REQUEUE", "CHECKPOINT"])
def test_a_preemptor_does_not_wait_for_a_victim_whose_node_has_died(preempt_policy):
    site = Site([1, 1], *HIGH_PREEMPTS_LOW, f"PREEMPTPOLICY {preempt_policy}")
    victims = [site.start_on(name, checkpoint="signal=USR1") for name in site.sizes]
    urgent = site.submit("high")
    first, second = sorted(victims, key=site.states)
    assert site.states(first, second) == "ER"
    site.cut_off(*site.nodes_of(first))
    site.run_for(30)
    site.finish_stopping(second)
    assert site.states(urgent) == "R"


def test_dependants_do_not_wait_for_ever_for_a_process_that_cannot_be_killed():
    site = Site([2])
    stuck = site.start_on("n1")
    child = site.submit("low", depend=f"afterany:{stuck}")
    site.ask(requests.Delete([str(stuck)]))
    site.run_for(TIMEOUT_S)
    assert site.states(child) == "H"
    site.run_for(90)
    assert site.states(child) == "R"


@pytest.mark.parametrize(("rerunnable", "state"), [(False, "C"), (True, "Q")])
def test_the_order_to_stop_a_disowned_run_says_whether_the_job_is_requeued(rerunnable, state):
    """The first node puts the output of a requeued job's run under another name."""
    site = Site([1, 1], *HIGH_PREEMPTS_LOW, "PREEMPTPOLICY SUSPEND")
    job = site.start_on("n1+n2", "15:00", rerunnable=rerunnable)
    site.start_on("n2", queue="high")
    site.cut_off("n2")
    site.run_for(920)
    assert site.states(job) == state
    (order,) = site.stopping.values()
    assert order.requeues == rerunnable


def test_a_job_is_stored_as_exiting_while_it_waits_for_its_node_to_stop_it():
    site = Site([1])
    job = site.start_on("n1")
    site.ask(requests.Rerun([str(job)]))
    assert site.engine.store.job(job).state == "E"


def test_a_parallel_job_is_stored_as_exiting_once_it_has_lost_a_node():
    site = Site([1, 1])
    job = site.start_on("n1+n2")
    site.lose_part(job, "n2")
    assert site.engine.store.job(job).state == "E"


def test_a_rerun_is_not_kept_waiting_by_restarts_of_the_server():
    site = Site([1, 1])
    job = site.start_on("n1")
    site.ask(requests.Rerun([str(job)]))
    site.cut_off("n1")
    for _ in range(4):
        site.run_for(200)
        site.restart()
    assert site.states(job) == "H"


def test_a_clock_that_is_far_ahead_does_not_end_a_job_on_a_silent_node():
    site = Site([1])
    job = site.start_on("n1", "1:00:00")
    site.cut_off("n1")
    site.restart()
    jumps = (ClockJump(100 * 86400, 0),)
    site.now = Now(site.now.wall + jumps[0].size_s, site.now.uptime, jumps)
    for _ in range(400):
        site.now = Now(site.now.wall + STEP_S, site.now.uptime + STEP_S, jumps)
        site.engine.apply(Tick(), site.now)
        if site.states(job) == "C":
            break
    assert 3600 <= site.now.uptime <= 3630


def test_output_on_a_dead_node_is_named_by_doctor_and_given_up_with_the_node():
    site = Site([1, 1])
    record = site.cluster.nodes["n1"].record
    node_state.save(site.cluster, replace(record, hardware=Hardware(1, 1 << 30, 1, spool_dir="/s")))
    job = site.start_on("n1", rerunnable=False)
    site.cut_off("n1")
    site.run_for(60)
    site.manage("set", "n1", ("state", "=", "dead"))
    assert any("output of 1 run" in finding.cause for finding in site.findings("n1"))
    site.manage("delete", "n1")
    site.wait(1)
    run = site.store.last_run(job, None)
    assert run.outcome.exit_status == exit_status.LOST
    assert run.output.state == OutputState.UNDELIVERED
    assert run.outcome.comment.endswith("left in the spool on n1, which has been deleted")
    assert "yet to be fetched" not in run.outcome.comment


def test_a_nodes_times_are_counted_although_the_tick_skips_the_node():
    site = Site([1])
    site.run_for(100)
    job = site.start_on("n1")
    site.wait(1)
    site.run_for(200)
    site.end(job)
    site.wait(1)
    site.run_for(50)
    node = site.cluster.nodes["n1"]
    node_state.count_time(site.cluster, node)
    assert (node.known_s, node.active_s, node.in_state_s) == (352, 201, 50)
    assert node.up_s >= 352 - STEP_S


def operations_of_a_tick(site):
    site.now = Now(site.now.wall + 1, site.now.uptime + 1)
    return count_operations(lambda: site.engine.apply(Tick(), site.now))


def test_the_cost_of_a_tick_does_not_grow_with_idle_busy_or_long_dead_nodes():
    def cost(count):
        site = Site([1] * count)
        site.submit("low", "walltime=0", array=f"1-{count // 3}")
        site.cut_off(*[name for name, node in site.cluster.nodes.items() if not node.parts][::2])
        for seconds in (60, 7 * TIMEOUT_S, 1):
            site.wait(seconds)
        assert not site.cluster.silences.watched and site.cluster.silences.by_node
        return operations_of_a_tick(site)

    assert cost(90) == cost(9)


def test_the_jobs_of_many_dead_nodes_are_given_up_over_several_ticks():
    site = Site([100] * 6)
    array = site.submit("low", "walltime=0", array="1-600", rerunnable=True)
    site.cut_off(*site.sizes)
    site.wait(60)
    while site.cluster.jobs[array].array.running == 600:
        assert silence.silent_s(site.cluster, site.cluster.nodes["n1"]) <= 7 * TIMEOUT_S
        site.wait(60)
    assert site.cluster.jobs[array].array.running == 300
    site.wait(0.2)
    assert site.cluster.jobs[array].array.running == 0
