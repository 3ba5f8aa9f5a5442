"""Changes to the scheduler's policy. Each applies whole or not at all."""

from msgspec.structs import replace

from torsion.model.scheduler_records import PolicySetting, SchedulerConfig
from torsion.pbs import errors
from torsion.pbs.escaping import counted, one_line
from torsion.protocol.replies import Done
from torsion.protocol.requests import Configure
from torsion.rules import permissions
from torsion.rules.events import Caller, LogNotice
from torsion.rules.state import Cluster
from torsion.scheduler.config import maui_parser, validate
from torsion.scheduler.config.keys import split_key
from torsion.scheduler.config.parameters import ACCUMULATING, BASE_SETTING
from torsion.scheduler.config.policy import PRESETS, Policy
from torsion.scheduler.config.unknown_names import Inventory

_Result = tuple[Policy, Done]
# A policy is read in one step, during which the server answers nobody.
_LARGEST_TRIAL = 128 * 1024


def configure(cluster: Cluster, caller: Caller, request: Configure) -> Done:
    if not request.trial:
        permissions.require(caller, manager=True)
    elif len(request.text) > _LARGEST_TRIAL and not caller.manager:
        cause = f"only a manager may check a policy of over {_LARGEST_TRIAL // 1024}kb"
        raise errors.refusal(errors.UNAUTHORIZED, cause)
    verbs = {"load": _load, "set": _set, "unset": _unset, "reset": _reset}
    policy, done = verbs[request.verb](cluster, caller, request)
    if not request.trial:
        cluster.scheduler.settings.set_policy(policy)
        cluster.changes.configuration = policy.configuration
        cluster.reconsider()
        cluster.effects += (
            LogNotice(f"policy: {it}, at request of {caller.title}") for it in done.results
        )
    return done


def inventory(cluster: Cluster) -> Inventory:
    return Inventory(cluster.queues, cluster.capacity.rooms.values())


def _load(cluster: Cluster, caller: Caller, request: Configure) -> _Result:
    source = one_line(request.source)
    present = cluster.scheduler.policy
    policy, remarks = validate.load_policy(request.text, source, inventory(cluster), present)
    settings = counted(len(policy.configuration.settings), "setting")
    verb = "would load" if request.trial else "loaded"
    return policy, Done(warnings=remarks, results=[f"{verb} {settings} from {source}"])


def _set(cluster: Cluster, caller: Caller, request: Configure) -> _Result:
    """What a file would only be told of is an error here, for nothing else was asked."""
    reading, present = maui_parser.read(request.text, ""), cluster.scheduler.policy.configuration
    if faults := reading.errors + reading.ignored:
        raise errors.PbsError(1, one_line(faults[0][1]))
    if not reading.settings and not reading.base:
        raise errors.PbsError(1, "name a setting")
    changed = {
        key: PolicySetting(it.value, f"set by {caller.title}")
        for key, it in reading.settings.items()
    }
    configuration = SchedulerConfig(reading.base or present.base, present.settings | changed)
    policy = Policy(configuration)
    remarks = [it for _, it in reading.remarks]
    known = inventory(cluster)
    for key, setting in changed.items():
        remarks += filter(None, [validate.remark_on(policy, key, known)])
        # In a file, a second line would have added to the first.
        earlier = present.settings.get(key, setting).value
        if split_key(key).attribute in ACCUMULATING and earlier not in setting.value:
            remarks.append(f"{key} was {earlier}, which this replaces")
    results = [f"{key} is {it.value}" for key, it in changed.items()]
    if reading.base:
        results.append(f"{BASE_SETTING} is {dict(policy.effective())[BASE_SETTING].value}")
    return policy, Done(warnings=remarks, results=results)


def _unset(cluster: Cluster, caller: Caller, request: Configure) -> _Result:
    present = cluster.scheduler.policy.configuration
    try:
        keys = maui_parser.keys_named(request.text, present.settings)
    except ValueError as error:
        raise errors.PbsError(1, one_line(f"{request.text[:200]}: {error}")) from None
    if not keys or not present.settings.keys() >= set(keys):
        raise errors.PbsError(1, f"{one_line(request.text[:200])} is not set", "see showconfig")
    kept = dict(present.settings)
    for key in keys:
        kept.pop(key, None)
    policy = Policy(replace(present, settings=kept))
    return policy, Done(results=[f"{key} is unset" for key in keys])


def _reset(cluster: Cluster, caller: Caller, request: Configure) -> _Result:
    if request.text not in PRESETS:
        raise errors.refusal(errors.BAD_VALUE, f"the policies are {', '.join(PRESETS)}")
    return Policy(PRESETS[request.text]), Done(results=[f"the policy is now {request.text}"])
