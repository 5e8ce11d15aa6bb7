"""Checks of a block pool and its prefix index that are too slow for a worker to run."""

from collections import Counter

from baton.kv_cache.layout import NO_BLOCK
from baton.protocol.prefix_keys import SHORT_KEY_BYTES


def audit_pool(pool):
    """Checks that every block is in exactly one place, and that every reference has an owner."""
    pool.audit_counts()
    assert sorted([*pool._references, *pool._idle, *pool._free]) == list(range(pool.first, pool.first + pool.touched))
    assert pool._idle.keys() == pool.cached - pool._references.keys()
    assert pool.transient <= pool.cached and pool._idle_transient.keys() == pool.transient & pool._idle.keys()
    references = Counter()
    for reservation in pool._reservations:
        held = [block for table in reservation.tables.values() for block in table if block != NO_BLOCK]
        held += reservation.pinned
        assert len(set(held)) <= reservation.size
        references.update(held)
    assert references == pool._references
    assert pool._pins == Counter(block for reservation in pool._reservations for block in reservation.pinned)
    counted_twice = pool._pins.total() - len(pool._pins)
    assert pool.reserved == sum(reservation.size for reservation in pool._reservations) - counted_twice


def audit_kv(engine):
    for manager in engine.kv.managers:
        audit_pool(manager.pool)
        audit_index(manager.index, manager.states.snapshots if manager.states else None)


def routing_keys_of(engine):
    """What a router should know of an engine's own memory."""
    keys = [key for tier in engine.kv.tiers if not tier.store.identity for key in tier.store.routing_keys()]
    for manager in engine.kv.managers:
        keys += [key for key, cached in manager.index.by_key.items() if cached.is_routing_key]
        keys += manager.states.snapshots.by_key if manager.states else []
    return {key[:SHORT_KEY_BYTES] for key in keys}


def audit_index(index, snapshots):
    kept = snapshots.by_key if snapshots else {}
    assert sorted([*index._by_block, *(block for each in kept.values() for block in each)]) == sorted(
        index._pool.cached
    )
    assert kept.keys() <= index.by_key.keys() and len(kept) <= (snapshots.most if snapshots else 0)
    listed = {block: s for s in index.by_key.values() for block in s.blocks if block != NO_BLOCK}
    assert listed == index._by_block and set(listed.values()) == set(index.by_key.values())
    assert {child for children in index._children.values() for child in children} == set(index.by_key.values())
