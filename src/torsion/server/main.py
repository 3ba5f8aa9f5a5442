"""The start of pbs_server, which opens its store and then runs as the leader or as a standby."""

import asyncio
import logging
import sys
from contextlib import closing
from typing import NoReturn

from torsion.daemon import unused_torque_files
from torsion.daemon.daemonize import DaemonContext
from torsion.pbs.errors import PbsError
from torsion.server import open_store, store_fault
from torsion.server.leader import Leader
from torsion.state_directory import StateDirectory
from torsion.store.interface import Store, StoreAway, StoreDamaged, StoreError
from torsion.store.location import PostgresLocation, require_driver

log = logging.getLogger(__name__)
# This is how long the commit thread may have to wait for the GIL after each SQL statement.
_GIL_SWITCH_INTERVAL_S = 0.0005
_PAUSE_AFTER_FAILURE_S = 1.0


async def serve(context: DaemonContext) -> None:
    """Runs the server until it is cancelled. Raises PbsError if it cannot go on."""
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    state_dir = context.state_dir
    if state_dir.front_daemon() != "pbs_server":
        raise PbsError(1, f"{state_dir.path} holds no server", "this host has joined a cluster")
    for notice in unused_torque_files.notices(state_dir):
        log.warning("%s", notice)
    try:
        if location := PostgresLocation.of(state_dir):
            await _serve_on_postgres(context, location)
        else:
            await _serve_on_sqlite(context)
    except StoreDamaged as error:
        fault = _record_store_fault(state_dir, error)
        raise PbsError(store_fault.EXIT_STATUS, str(fault)) from None
    except StoreError as error:
        raise PbsError(1, str(error)) from None


async def _serve_on_sqlite(context: DaemonContext) -> None:
    with closing(open_store.open_sqlite(context.state_dir)) as store:
        _prepare_to_lead(store, context)
        await Leader(context, store, location=None, list_servers=list).serve()


async def _serve_on_postgres(context: DaemonContext, location: PostgresLocation) -> NoReturn:
    """Alternates between waiting for the lease and leading while it holds the lease."""
    require_driver()
    from torsion.server.standby import Standby
    from torsion.store.postgres import PostgresStore
    from torsion.store.postgres_connection import StoreRefused

    store_fault.clear(context.state_dir)
    with closing(Standby(context, location)) as standby:
        while True:
            lease = await standby.wait_for_lease()
            try:
                with closing(PostgresStore(location.url, lease)) as store:
                    _prepare_to_lead(store, context)
                    standby.load_authority(store)
                    log.info("this server leads, in epoch %d", store.epoch)
                    await Leader(context, store, location, standby.servers).serve()
                log.warning("this server could not renew its lease, and stands by")
            except (StoreAway, StoreRefused) as error:
                log.warning("%s", error)
                lease.release()
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            finally:
                lease.release()


def _prepare_to_lead(store: Store, context: DaemonContext) -> None:
    open_store.make_ready(store, context.state_dir)
    open_store.distrust_clock_for_new_store(store, context.state_dir, context.log.clock)


def _record_store_fault(state_dir: StateDirectory, error: StoreDamaged) -> store_fault.StoreFault:
    if isinstance(error, open_store.StoreOutdated):
        remedy = f"{error.remedy}; or {store_fault.how_to_restore(state_dir)}"
    else:
        remedy = store_fault.how_to_repair(state_dir)
    fault = store_fault.StoreFault(str(error), remedy)
    store_fault.write(state_dir, fault)
    return fault
