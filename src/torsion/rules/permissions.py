"""Who is a manager or an operator, and who may see or change a job."""

from torsion.model.job import SERVER_HOST, Job
from torsion.model.settings import Server
from torsion.pbs import acl, errors
from torsion.rules.events import Caller


def caller_of(
    server: Server, user: str, uid: int, groups: tuple[str, ...], via: str, server_uid: int
) -> Caller:
    """Works out the rights of a user whose request comes from the host `via`.

    The first of `groups` is the user's primary group.
    """
    if via == SERVER_HOST:
        host = server.name
        is_manager = uid in (0, server_uid) or acl.on_server(server.managers, user, host)
        is_operator = acl.on_server(server.operators, user, host)
        is_root_allowed = acl.on_server(server.acl_roots, user, host)
    else:
        host = via
        is_manager = acl.on_named_host(server.managers, user, host, server.name)
        is_operator = acl.on_named_host(server.operators, user, host, server.name)
        is_root_allowed = acl.on_matching_host(server.acl_roots, user, host, server.name)
    barred = ""
    if uid == 0 and server.shared and not is_root_allowed:
        barred = f"root's jobs are refused unless the server's acl_roots has {user}@{host}"
    return Caller(
        user,
        uid,
        groups[0],
        host,
        manager=is_manager,
        operator=is_manager or is_operator,
        via=via,
        barred=barred,
        other_groups=groups[1:],
    )


def owns(caller: Caller, job: Job) -> bool:
    return caller.user == job.request_group.user and not caller.barred


def may_see_all(server: Server, caller: Caller) -> bool:
    """Whether the caller may see other users' jobs."""
    return server.query_other_jobs or caller.operator


def may_see(server: Server, caller: Caller, job: Job) -> bool:
    return may_see_all(server, caller) or owns(caller, job)


def may_change(caller: Caller, job: Job) -> bool:
    """Whether the caller may change a job, and so may also read what is private in it."""
    return caller.operator or owns(caller, job)


def require(caller: Caller, *, manager: bool) -> None:
    """Raises PbsError unless the caller is a manager or, with `manager=False`, an operator."""
    is_allowed = caller.manager if manager else caller.operator
    if not is_allowed:
        role = "a manager" if manager else "an operator"
        detail = "MSG=error in permissions (PERM_OPorMGR)"
        raise errors.refusal(errors.UNAUTHORIZED, f"{caller.title} is not {role}", detail=detail)
