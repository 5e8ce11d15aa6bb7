"""Keeps each sequence's block table: reuse from the prefix cache, copy on write, windows and state."""

from collections.abc import Callable

from baton.engine.request_state import Phase, RequestState, ScheduledChunk, Sequence
from baton.engine.state_manager import StateManager
from baton.kv_cache.block_pool import BlockPool, Holder
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.prefix_index import PrefixIndex
from baton.kv_cache.source import KVLoad
from baton.kv_cache.store import Copier, Store
from baton.kv_cache.tier import Tier
from baton.protocol.prefix_keys import is_checkpoint, keyed_tokens, likely_hit_ends, next_key, root_key
from baton.runner.settings import EngineSettings


class KVCacheManager:
    """Fills block tables from the pool. A shared or cached block is never written: its writer gets a copy first."""

    def __init__(
        self, settings: EngineSettings, layout: KVLayout, copy_block: Callable[[int, int], None], kv_rank: int = 0
    ) -> None:
        # A job runs its shared prefixes one after the other, so it need not fill the cache or push others out of it.
        for_batch = min(2 * layout.logical_blocks_for(settings.max_seq_len) * layout.groups, settings.num_blocks // 2)
        self.pool = BlockPool(settings.num_blocks, settings.blocks_of(kv_rank).start, for_batch)
        self.index = PrefixIndex(self.pool, settings.max_cached_prompts)
        self.states = StateManager(settings, layout, self.pool, self.index) if layout.state else None
        self.tiers: list[Tier] = []
        self._settings = settings
        self._layout = layout
        self._size = layout.tokens_per_block
        self._copy_block = copy_block
        self._reuses_partial_blocks = settings.reuses_partial_blocks and not layout.state

    def add_tier(self, store: Store, copier: Copier) -> None:
        """Adds a tier to those that are asked, in order, when a request is admitted."""
        snapshots = self.states.snapshots if self.states else None
        self.tiers.append(Tier(store, copier, self._layout, self.pool, self.index, snapshots))

    def watch_routing_keys(self, listener: Callable[[bytes, bool], None]) -> None:
        """Tells `listener` of each that comes or goes. With a recurrent state, they are the keys of its snapshots."""
        if self.states:
            self.states.snapshots.listeners.append(listener)
        else:
            self.index.on_routing_key = listener

    def tokens_found(self, req_state: RequestState) -> int:
        """Returns the length of the longest hit, in the pool and then in its tiers."""
        end, keys = len(self._find(req_state)), self.reusable_keys(req_state)
        for tier in self.tiers if req_state.phase is not Phase.GENERATION else ():
            end = tier.lookup(req_state.request.id, keys, end)
        return end * self._size

    def reusable_keys(self, req_state: RequestState) -> list[bytes]:
        """Returns the keys of the logical blocks that a hit may cover. The last token is always computed."""
        if not self._may_reuse(req_state):
            return []
        lead = req_state.lead
        most = ((req_state.context_tokens if req_state.awaits_handoff else len(lead.tokens)) - 1) // self._size
        self._extend_keys(req_state, lead, most)
        return lead.keys[1 : most + 1]

    def first_uncached_key(self, req_state: RequestState) -> bytes | None:
        """Returns the key of the first whole block that the request would have to compute, and could share."""
        keys = self.reusable_keys(req_state)[req_state.lead.computed // self._size :]
        return next((key for key in keys if key not in self.index.by_key), None)

    def blocks_needed(self, req_state: RequestState, tokens: int) -> int:
        settings, prompt_tokens = self._settings, len(req_state.request.prompt)
        return req_state.snapshot_blocks + self._layout.blocks_needed(
            tokens, settings.max_num_tokens, req_state.width, prompt_tokens, settings.max_draft_tokens
        )

    def tokens_held(self, sequence: Sequence) -> int:
        """Returns how many tokens the sequence's block table has room for."""
        return len(sequence.blocks) // self._layout.groups * self._size

    def reserve(self, req_state: RequestState, tokens: int) -> bool:
        """Reserves room for sequences of this length, less what running requests hold of the same prompt."""
        found = self._find(req_state)
        if req_state.phase is not Phase.GENERATION and len(found) * self._size < req_state.request.source_tokens:
            found = []
        pins = [block for blocks in found for block in blocks[: self._layout.full_groups]]
        reservation = self.pool.reserve(self.blocks_needed(req_state, tokens), pins)
        if reservation:
            req_state.reservation, req_state.lead.blocks = reservation, reservation.new_table()
            self._adopt(req_state, found)
        return reservation is not None

    def reuse(self, req_state: RequestState) -> None:
        """Searches the prefix cache again before the first chunk, since other requests may have added to it."""
        lead, found = req_state.lead, self._find(req_state)
        whole, count, blocks = max(lead.computed, len(found) * self._size), 0, list[int]()
        if self._reuses_partial_blocks and self._may_reuse(req_state):
            rest = keyed_tokens(req_state.request, lead.tokens, whole, min(whole + self._size, len(lead.tokens) - 1))
            count, blocks = self.index.closest_child(lead.keys[whole // self._size], rest)
        if whole + count < req_state.request.source_tokens:  # an encoder cannot go on from a part of its input
            return
        self._adopt(req_state, found)
        if count:
            for block in blocks:
                self.pool.share(block)
            lead.blocks += blocks
            self._move_on(lead, whole + count)

    def prepare(self, chunk: ScheduledChunk) -> None:
        """Finds blocks for all that a chunk writes, other than drafts."""
        req_state, sequence = chunk.req_state, chunk.sequence
        self.make_writable(sequence, chunk.end)
        if self.states:
            self.states.make_writable(req_state, sequence, self._unshare)
            if self._may_cache(req_state):  # snapshots must leave a request that is alone the room to end
                spare_blocks = self.pool.total - self.blocks_needed(req_state, req_state.most_tokens)
                self.states.plan_snapshots(req_state, sequence, chunk.end, spare_blocks)

    def make_writable(self, sequence: Sequence, end: int) -> None:
        """Gives the sequence private blocks up to `end`. Copies come first in the step, so their sources are freed."""
        table, pool, groups = sequence.blocks, self.pool, self._layout.groups
        for entry in range(sequence.computed // self._size * groups, len(table)):
            table[entry] = self._unshare(table[entry])
        while len(table) < -(-end // self._size) * groups:
            table.append(pool.take())

    def begin_load(self, req_state: RequestState, end: int) -> KVLoad:
        """Takes blocks for the prompt's logical blocks up to `end`, for a KV source to fill."""
        lead, groups = req_state.lead, self._layout.groups
        first, position = len(lead.blocks) // groups, self._next_position(req_state, end)
        self._release_expired(lead, position)
        lead.blocks += [NO_BLOCK] * ((end - first) * groups)
        entries, blocks = self._layout.entries_to_load(first, end, position), []
        for index, group in entries:
            if group < groups:
                blocks.append(self.pool.take())
                lead.blocks[index * groups + group] = blocks[-1]
        if self.states and len(blocks) < len(entries):
            blocks += self.states.blocks_to_load(req_state, position)
        req_state.reservation.hold(Holder.LOAD)
        return KVLoad(range(first, end), blocks, entries, req_state.reservation)

    def accept_load(self, req_state: RequestState, end: int) -> None:
        """Records that a cached prefix has been loaded up to this logical block, and caches it in the pool."""
        lead = req_state.lead
        self.advance(req_state, lead, end * self._size)
        self._note_hit_end(lead, end)
        if self.states and lead.state and self._may_cache(req_state):
            self.states.snapshots.add(lead.keys[end], lead.state.blocks, is_speculative=False)

    def advance(self, req_state: RequestState, sequence: Sequence, computed: int, is_draft: bool = False) -> None:
        """Records that the sequence's KV up to `computed` is in place and can be trusted, and caches it.

        The last token of an accepted draft `is_draft`: a recurrent state takes that in only with the next chunk.
        """
        if (first := sequence.computed // self._size) < (end := computed // self._size):
            self._publish(req_state, sequence, first, end)
            self._save(req_state, sequence, first, end, is_whole=False)
        self._move_on(sequence, computed)
        if self.states and not is_draft:
            self.states.publish(req_state, sequence, computed, self._may_cache(req_state))
        if sequence is req_state.trunk and computed == len(sequence.tokens) and req_state.phase is not Phase.CONTEXT:
            for branch in req_state.sequences:
                self.fork(req_state, sequence, branch)
            self.drop(req_state, sequence)
            req_state.trunk = None

    def fork(self, req_state: RequestState, parent: Sequence, child: Sequence) -> None:
        child.blocks = req_state.reservation.new_table(parent.blocks)
        child.computed, child.keys = parent.computed, list(parent.keys)
        if self.states and parent.state:
            self.states.start_from(req_state, child, parent.state.blocks, parent.computed)
            parent.state.is_private = False

    def drop(self, req_state: RequestState, sequence: Sequence) -> None:
        """Lets go of the blocks of a sequence that computes no more."""
        req_state.reservation.drop_table(sequence.blocks)
        if self.states:
            self.states.drop(req_state, sequence)

    def leave_in_cache(self, req_state: RequestState, sequences: list[Sequence]) -> None:
        """Caches all that these sequences have computed, each one's partial last block too. They write no more."""
        if not self._may_cache(req_state):
            return
        request, keys = req_state.request, []
        for sequence in sequences:
            whole = sequence.computed // self._size
            self._publish(req_state, sequence, 0, whole)
            for end in likely_hit_ends(sequence.computed + 1, self._size) if whole else ():
                self._note_hit_end(sequence, end)
            self._save(req_state, sequence, 0, whole, is_whole=True)
            keys += sequence.keys[1 : whole + 1]
            rest = keyed_tokens(request, sequence.tokens, whole * self._size, sequence.computed)
            if rest and self._reuses_partial_blocks:
                keys.append(next_key(sequence.keys[whole], rest))
                self._add(req_state, sequence.keys[whole], keys[-1], rest, self._blocks_at(sequence, whole))
        if keys:
            prompt = keyed_tokens(request, request.prompt, 0, len(request.prompt))
            self.index.remember(next_key(root_key(request), prompt), keys)

    def _add(self, req_state: RequestState, parent: bytes, key: bytes, tokens: list[int], blocks: list[int]) -> None:
        fresh = set(blocks) - self.pool.cached if req_state.request.is_batch else None
        self.index.add(parent, key, tokens, blocks)
        if fresh is None:
            self.pool.transient.difference_update(blocks)
        else:
            self.pool.transient |= fresh & self.pool.cached

    def _save(self, req_state: RequestState, sequence: Sequence, first: int, end: int, is_whole: bool) -> None:
        is_saved = req_state.request.is_saved and not req_state.request.is_batch
        for tier in self.tiers if is_saved and self._may_cache(req_state) else ():
            tier.keep(sequence.keys[first + 1 : end + 1], first, is_whole)

    def _unshare(self, block: int) -> int:
        if self.pool.is_private(block):
            return block
        self.pool.release(block)
        if (copy := self.pool.take()) != block:
            self._copy_block(block, copy)
        return copy

    def _may_cache(self, req_state: RequestState) -> bool:
        return self._settings.reuses_blocks and req_state.is_cacheable

    def _may_reuse(self, req_state: RequestState) -> bool:
        return self._settings.reuses_blocks and not req_state.scores_prompt and req_state.phase is not Phase.ENCODING

    def _find(self, req_state: RequestState) -> list[list[int]]:
        """Returns the blocks of each logical block in the longest usable hit in the pool."""
        layout = self._layout
        found: list[list[int]] = []
        usable, complete_from = 0, dict.fromkeys(layout.expiring, 0)
        for key in self.reusable_keys(req_state):
            cached = self.index.by_key.get(key)
            blocks = cached.blocks if cached else [NO_BLOCK] * layout.groups
            if NO_BLOCK in blocks[: layout.full_groups]:
                break
            found.append(blocks)
            for spec, groups in layout.expiring.items():
                if NO_BLOCK in blocks[groups.start : groups.stop]:
                    complete_from[spec] = len(found)
            position = self._next_position(req_state, len(found))
            if all(first <= spec.first_block_read(position, self._size) for spec, first in complete_from.items()):
                req_state.known_tokens = len(found) * self._size
                # A handoff brings the state with it.
                if not self.states or req_state.awaits_handoff or key in self.states.snapshots.by_key:
                    usable = len(found)
        return found[:usable]

    def _next_position(self, req_state: RequestState, logical_blocks: int) -> int:
        return req_state.context_tokens if req_state.phase is Phase.GENERATION else logical_blocks * self._size

    def _adopt(self, req_state: RequestState, found: list[list[int]]) -> None:
        layout, lead = self._layout, req_state.lead
        held = lead.computed // self._size
        if len(found) <= held:
            return
        lead.blocks += [NO_BLOCK] * ((len(found) - held) * layout.groups)
        self._move_on(lead, len(found) * self._size)
        for entry in layout.entries_read(held, len(found), self._next_position(req_state, len(found))):
            index, group = divmod(entry, layout.groups)
            lead.blocks[entry] = found[index][group]
            self.pool.share(lead.blocks[entry])
            if group < layout.full_groups:
                req_state.reservation.pin(lead.blocks[entry])
        self._note_hit_end(lead, len(found))
        if self.states and not req_state.awaits_handoff:
            self.states.start_from(req_state, lead, self.states.snapshots.use(lead.keys[len(found)]), lead.computed)

    def _note_hit_end(self, sequence: Sequence, logical_blocks: int) -> None:
        if not self.states:
            self.index.add_routing_key(sequence.keys[logical_blocks])

    def _move_on(self, sequence: Sequence, computed: int) -> None:
        self._release_expired(sequence, computed)
        sequence.computed = computed

    def _release_expired(self, sequence: Sequence, position: int) -> None:
        """Frees the blocks that no token from `position` on reads."""
        width = self._layout.groups
        for spec, groups in self._layout.expiring.items():
            first = spec.first_block_read(sequence.computed, self._size)
            end = min(spec.first_block_read(position, self._size), len(sequence.blocks) // width)
            for entry in (index * width + group for index in range(first, end) for group in groups):
                self.pool.release(sequence.blocks[entry])
                sequence.blocks[entry] = NO_BLOCK

    def _publish(self, req_state: RequestState, sequence: Sequence, first: int, end: int) -> None:
        if not self._may_cache(req_state):
            return
        self._extend_keys(req_state, sequence, end)
        request = req_state.request
        prompt_ends = *likely_hit_ends(len(request.prompt), self._size), request.images_end // self._size
        for index in range(first, end):
            start, blocks = index * self._size, self._blocks_at(sequence, index)
            tokens = keyed_tokens(request, sequence.tokens, start, start + self._size)
            self._add(req_state, sequence.keys[index], sequence.keys[index + 1], tokens, blocks)
            if index + 1 in prompt_ends or is_checkpoint(index + 1, self._size):
                self._note_hit_end(sequence, index + 1)
            if start + self._size <= len(request.prompt):
                for block in blocks[: self._layout.full_groups]:
                    req_state.reservation.pin(block)

    def _extend_keys(self, req_state: RequestState, sequence: Sequence, logical_blocks: int) -> None:
        keys = sequence.keys
        if not keys:
            keys.append(root_key(req_state.request))
        for start in range((len(keys) - 1) * self._size, logical_blocks * self._size, self._size):
            keys.append(next_key(keys[-1], keyed_tokens(req_state.request, sequence.tokens, start, start + self._size)))

    def _blocks_at(self, sequence: Sequence, index: int) -> list[int]:
        return sequence.blocks[index * self._layout.groups : (index + 1) * self._layout.groups]
