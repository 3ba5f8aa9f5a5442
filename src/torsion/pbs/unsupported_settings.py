"""TORQUE's settings that mean nothing here, and what takes the place of each."""

_BY_CERTIFICATE = "hosts are trusted by certificate; see `torsion token` and `torsion join`"
_RECONCILED = "server and nodes always compare their runs, at every report"
_NO_THREADS = "the server has no thread pool, and its time limits need no tuning"
_LOGS = "logs are daily files of one level, kept for log_keep_days"
_HEALTH = "a node that fails its node_check_script is always withdrawn, and says why"
_ARRAYS = "an array is one record, however many elements it has"
_DELETION = "a deleted job is always complete within moments; see kill_delay"
_LOCK = "the lock is always server_priv/server.lock"
_HISTORY = "finished jobs stay in the store; see job_history_duration and tracejob"
_ROUTING = "a job is routed as soon as a destination takes it, held or not, and waits until then"
_NO_CRAY = "Cray systems and NUMA boards are not supported"

# Each table has an explanation, and then the names of the settings that it is for.
_DERIVED = {
    "what is available follows from the nodes": "resources_available",
    "it follows from nodes, procs or select": "resources_default.nodect resources_default.procct",
}
_SERVER = {
    _BY_CERTIFICATE: "acl_hosts acl_host_enable allow_node_submit node_submit_exceptions"
    " submit_hosts credential_lifetime authorized_users acl_user_hosts acl_group_hosts",
    _RECONCILED: "mom_job_sync job_stat_rate poll_jobs job_sync_timeout job_must_report"
    " job_full_report_time node_ping_rate",
    _NO_THREADS: "max_threads min_threads thread_idle_seconds tcp_timeout tcp_incoming_timeout",
    _LOGS: "log_events log_level log_file_max_size log_file_roll_depth",
    "accounting files are kept until you delete them": "accounting_keep_days",
    _HEALTH: "down_on_error note_append_on_error",
    _ARRAYS: "clone_batch_delay clone_batch_size idle_slot_limit ghost_array_recovery"
    " moab_array_compatible",
    _DELETION: "job_nanny job_force_cancel_time timeout_for_job_delete timeout_for_job_requeue",
    _LOCK: "lock_file lock_file_update_time lock_file_check_time",
    _HISTORY: "record_job_info record_job_script job_log_file_max_size job_log_file_roll_depth"
    " job_log_keep_days use_jobs_subdirs",
    _NO_CRAY: "cray_enabled nppcu pass_cpuclock pass_cpu_clock",
    "the scheduler runs whenever something changes": "scheduler_iteration",
    "see NODEALLOCATIONPOLICY in showconfig": "node_pack",
    "a node has a slot for each CPU unless its np is set": "auto_node_np np_default",
    "use resources_default.nodes": "default_node",
    "nodes are kept in the store; see `print node`": "dont_write_nodes_file node_suffix",
    "a job runs as the user who submits it": "allow_proxy_user disable_server_id_check",
    "ids always end in the server's host name": "server_name job_suffix_alias"
    " display_job_server_suffix",
    "a deleted job's exit status is 271": "exit_code_canceled_job",
    "a job that began is rerun only as its -r allows, or by qrerun": "automatic_requeue_exit_code"
    " disable_automatic_requeue",
    "a rerun keeps the earlier output as FILE.run1": "copy_on_rerun",
    "mail goes out at once, as the server's user, and never with -m n": "mail_uid no_mail_force"
    " email_batch_seconds",
    "each GPU goes to one job": "default_gpu_mode gres_modifiers",
    "a job has one cgroup on each node; see enforce_memory": "cgroup_per_task legacy_vmem",
    "an interactive job may run on any node": "interactive_jobs_can_roam",
    "use resources_default.naccesspolicy = singlejob": "job_exclusive_on_use",
    **_DERIVED,
    "minimums hold for what a job names and, in routing, for its defaults": "queue_centric_limits",
    "generic resources are in the policy; see GRES in showconfig": "tokens",
    "the scheduler is part of the server": "sched_version",
    "the scheduler has no costs": "resources_cost system_cost",
}
_QUEUE = {
    _ROUTING: "route_held_jobs route_waiting_jobs route_retry_time route_lifetime alt_router"
    " rendezvous_retry is_transit",
    _NO_CRAY: "required_login_property",
    _RECONCILED: "max_report ghost_queue",
    "use acl_hosts, or features_required": "hostlist resources_max.neednodes"
    " resources_min.neednodes",
    "whether a job is rerun follows from its -r": "restartable",
    "use resources_max and resources_min": "req_information_max req_information_min"
    " req_information_default",
    **_DERIVED,
}
_NODE = {
    "pbs_mom listens on no port": "mom_service_port mom_manager_port",
    "the node reports it": "status gpu_status mic_status ntype power_state"
    " total_sockets total_numa_nodes total_cores total_threads"
    " dedicated_sockets dedicated_numa_nodes dedicated_cores dedicated_threads",
    _NO_CRAY: "numa_board_str num_node_boards numa_gpu_node_str mics",
    "take the node out of service with state = offline": "ttl acl requestid",
}


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: explanation for explanation, names in table.items() for name in names.split()}


_EXPLANATIONS = {"server": _by_name(_SERVER), "queue": _by_name(_QUEUE), "node": _by_name(_NODE)}


def notice(kind: str, attribute: str) -> str:
    """Returns the warning about an unsupported attribute, or nothing for any other."""
    table, name = _EXPLANATIONS[kind], attribute.lower()
    explanation = table.get(name) or table.get(name.partition(".")[0])
    return f"{attribute} has no effect and is not kept: {explanation}" if explanation else ""
