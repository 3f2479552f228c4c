"""Copying a whole store into another, row by row, so that every id and decision stays as it is."""

from fsm_agent.errors import RunBusy, UsageError
from fsm_agent.store import records
from fsm_agent.store.database import Tx
from fsm_agent.store.store import Store

_ORDERED = {"runs": "number", "steps": "run_id, seq", "inbox": "number"}


def copy_store(source: Store, target: Store) -> int:
    """Add all runs of `source` to `target`, or none. Returns how many. `source` is only read."""
    if source.database is target.database:
        raise UsageError(f"{source.database.label} cannot be copied into itself.")

    def read(old: Tx) -> int:
        for run_id, owner, epoch in old.execute("SELECT id, owner, epoch FROM runs WHERE owner IS NOT NULL").fetchall():
            if source.database.is_driving(old, owner, epoch):
                raise RunBusy(f"Run {run_id!r} is being driven. Stop all that uses {source.database.label} first.")
        return target.database.write(lambda new: _copy(old, new, target.database.label))

    return source.database.read(read)


def _copy(old: Tx, new: Tx, label: str) -> int:
    run_ids = {run_id for (run_id,) in old.execute("SELECT id FROM runs")}
    if clashes := sorted(run_id for (run_id,) in new.execute("SELECT id FROM runs") if run_id in run_ids):
        more = f" and {len(clashes) - 1} more of these" * (len(clashes) > 1)
        raise UsageError(f"{label} already has the run {clashes[0]!r}{more}. Nothing was copied.")
    records.add_setups(new, old.execute("SELECT id, body FROM setups"))
    for table, order in _ORDERED.items():
        # The target counts `number` up by itself, after the rows that it has. An owner means nothing there.
        names = (column[0] for column in old.execute(f"SELECT * FROM {table} LIMIT 0").description)
        columns = ", ".join(name for name in names if name not in ("number", "owner"))
        rows = old.execute(f"SELECT {columns} FROM {table} ORDER BY {order}")
        while chunk := rows.fetchmany(records.ROWS_PER_INSERT):
            records.insert_rows(new, table, columns, chunk)
    return len(run_ids)
