"""The order of a model's queue.

Jobs go by `shared_rank`, which only an admin's priority sets. Within a rank the keys take turns, a job each, and the
one that was served longest ago is next. A lane is one key's jobs of one rank. They go by `own_rank`, and then by age.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from mutoscope.scheduler.database import Database, Now, jobs, keys, turns
from mutoscope.scheduler.records import Job


class Lane(NamedTuple):
    shared_rank: int
    owner: str
    turn: int  # when it was last served, or 0
    max_running: int | None
    max_daily_gpu_seconds: float | None
    held: bool  # its key has used up today's GPU seconds
    depth: int  # 0 unless it was asked for

    def in_order(self, model: str) -> sa.Select[Any]:
        """The `seq` of its jobs."""
        queue = jobs.alias()
        own = _in_lane(queue, model, self.shared_rank, self.owner)
        return sa.select(queue.c.seq).where(own).order_by(queue.c.own_rank, queue.c.seq)


def _in_lane(table: sa.FromClause, model: Any, shared_rank: Any, owner: Any) -> sa.ColumnElement[bool]:
    same = (table.c.model == model) & (table.c.shared_rank == shared_rank) & (table.c.owner == owner)
    return (table.c.status == "queued") & same


def _lanes_query(with_depths: bool) -> sa.Select[Any]:
    """It hops along the index from each lane's first job to the next's, so its cost does not grow with the queue."""
    model = sa.bindparam("model", type_=sa.Text)
    queue = jobs.alias("queue")
    head = jobs.alias("head")
    first = (
        sa.select(queue.c.seq)
        .where(queue.c.status == "queued", queue.c.model == model)
        .order_by(queue.c.shared_rank, queue.c.owner, queue.c.own_rank, queue.c.seq)
        .limit(1)
    )
    next_owner = first.where(queue.c.shared_rank == head.c.shared_rank, queue.c.owner > head.c.owner)
    next_rank = first.where(queue.c.shared_rank > head.c.shared_rank)
    next_head = sa.func.coalesce(next_owner.scalar_subquery(), next_rank.scalar_subquery())
    heads = sa.select(first.scalar_subquery().label("seq")).cte("heads", recursive=True)
    heads = heads.union_all(sa.select(next_head).join_from(heads, head, head.c.seq == heads.c.seq))

    its_turn = (turns.c.model == model) & (turns.c.shared_rank == head.c.shared_rank) & (turns.c.owner == head.c.owner)
    turn = sa.func.coalesce(turns.c.turn, 0)
    held = sa.func.coalesce(keys.c.held_until, 0) > Now()
    depth: sa.ColumnElement[int] = sa.literal(0)
    if with_depths:
        its_jobs = _in_lane(queue, model, head.c.shared_rank, head.c.owner)
        depth = sa.select(sa.func.count()).where(its_jobs).scalar_subquery()
    return (
        sa.select(head.c.shared_rank, head.c.owner, turn, keys.c.max_running, keys.c.max_daily_gpu_seconds, held, depth)
        .join_from(heads, head, head.c.seq == heads.c.seq)
        .outerjoin(turns, its_turn)
        .outerjoin(keys, keys.c.id == head.c.owner)
        .order_by(head.c.shared_rank, turn, head.c.seq)
    )


def _behind_query() -> sa.Select[Any]:
    """Plain ranges of one index, which both databases count far faster than a comparison of pairs."""
    own = _in_lane(jobs, sa.bindparam("model"), sa.bindparam("shared_rank"), sa.bindparam("owner"))
    count = sa.select(sa.func.count()).where(own)
    own_rank = sa.bindparam("own_rank", type_=sa.Integer)
    less_urgent = count.where(jobs.c.own_rank > own_rank)
    newer = count.where(jobs.c.own_rank == own_rank, jobs.c.seq > sa.bindparam("seq"))
    return sa.select(less_urgent.scalar_subquery() + newer.scalar_subquery())


_LANES = {with_depths: _lanes_query(with_depths) for with_depths in (False, True)}
_BEHIND = _behind_query()


class Turns:
    def __init__(self, database: Database) -> None:
        self._db = database
        latest = sa.select(sa.func.coalesce(sa.func.max(turns.c.turn), 0))
        next_turn = latest.where(turns.c.model == sa.bindparam("of_model")).scalar_subquery() + 1
        insert = database.insert(turns).values(turn=next_turn)
        self._take = insert.on_conflict_do_update(
            index_elements=["model", "shared_rank", "owner"],
            set_={"turn": insert.excluded.turn},
            where=turns.c.turn == sa.bindparam("seen"),
        ).returning(turns.c.turn)

    def lanes(self, model: str, with_depths: bool = False) -> list[Lane]:
        """Those in which jobs wait. The first is served next."""
        return [Lane(*row) for row in self._db.rows(_LANES[with_depths], {"model": model})]

    def take(self, model: str, lane: Lane) -> bool:
        """Send a lane to the back. False if another worker has just taken this turn."""
        which = {"model": model, "shared_rank": lane.shared_rank, "owner": lane.owner}
        return self._db.row(self._take, which | {"of_model": model, "seen": lane.turn}) is not None

    def position(self, job: Job) -> int:
        """1 for the job that is next, if no other arrives and no cap holds one back."""
        lanes = self.lanes(job.model, with_depths=True)
        own = next((lane for lane in lanes if (lane.shared_rank, lane.owner) == (job.shared_rank, job.owner)), None)
        if own is None:  # it has just been claimed
            return 1
        place = {name: getattr(job, name) for name in ("model", "shared_rank", "owner", "own_rank", "seq")}
        turns_needed = max(1, own.depth - self._db.row(_BEHIND, place)[0])
        position = turns_needed
        turns_each = turns_needed
        for lane in lanes:
            if lane is own:
                turns_each -= 1  # the lanes after it have their last turn after this job's
            elif lane.held and not own.held:
                continue
            elif lane.shared_rank < own.shared_rank:
                position += lane.depth
            elif lane.shared_rank == own.shared_rank:
                position += min(lane.depth, turns_each)
        return position

    def next_up(self, model: str, lanes: list[Lane], limit: int) -> list[Job]:
        """The lanes' jobs, in the order of their claims."""
        order = list(itertools.islice(_rounds(lanes), limit))
        queued: dict[Lane, Iterator[Any]] = {}
        for lane, count in Counter(order).items():
            query = jobs.select().where(jobs.c.seq.in_(lane.in_order(model).limit(count)))
            queued[lane] = iter(self._db.rows(query.order_by(jobs.c.own_rank, jobs.c.seq)))
        rows = [next(queued[lane], None) for lane in order]
        return [Job(**row._asdict()) for row in rows if row]


def _rounds(lanes: list[Lane]) -> Iterator[Lane]:
    """Each lane once for each of its jobs, in the order of the claims."""
    for _, same_rank in itertools.groupby(lanes, key=lambda lane: lane.shared_rank):
        waiting = list(same_rank)
        served = 0
        while waiting := [lane for lane in waiting if lane.depth > served]:
            yield from waiting
            served += 1
