"""Track the source columns of each column through all transforms, to detect a predictor that leaks y."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch

AGGREGATE_FILE_NAME = "the aggregate"  # The placeholder file name of the rows that `aggregate` creates.


@dataclass(frozen=True)
class PooledSources:
    """The source columns and the rows that a summary, such as a mean, was computed from."""

    sources: frozenset[str]
    blocks: list[Block]

    @classmethod
    def from_blocks(cls, sources: frozenset[str], blocks: Sequence[Block]) -> PooledSources:
        """Create a pool that retains only the row numbers of `blocks`."""
        return cls(
            sources,
            [
                replace(block, chunks=[piece for piece in block.chunks if ROW_NUMBER_KEY in piece.keys])
                for block in blocks
            ],
        )

    def includes_any_row(self, block: Block, batch: ColumnBatch) -> bool:
        """Return whether the pool includes any row of `batch`.

        Aggregated rows cannot be matched with the rows of a file, so they are assumed to overlap.
        """
        if (block.first_file == AGGREGATE_FILE_NAME) != (self.blocks[0].first_file == AGGREGATE_FILE_NAME):
            return True
        same_file_blocks = (pooled for pooled in self.blocks if pooled.files == block.files)
        return any(
            np.isin(batch[ROW_NUMBER_KEY], pooled.load([ROW_NUMBER_KEY])[ROW_NUMBER_KEY]).any()
            for pooled in same_file_blocks
        )


@dataclass(frozen=True)
class Lineage:
    """The origin of a column's values. A source identifies a column as it was read from its file."""

    sources: frozenset[str] = frozenset()
    # The sources whose value in the same row contributes to the column.
    same_row_sources: frozenset[str] = frozenset()
    pools: tuple[PooledSources, ...] = ()  # Summaries over other rows that contribute to the column.
    aggregate_pools: tuple[PooledSources, ...] = ()  # The inputs of `aggregate`. A join turns these into `pools`.

    @classmethod
    def from_source(cls, source: str) -> Lineage:
        return cls(frozenset([source]), frozenset([source]))

    @classmethod
    def combine(cls, lineages: Iterable[Lineage]) -> Lineage:
        """Return the union of `lineages`."""
        total = cls()
        for lineage in lineages:
            total = cls(
                total.sources | lineage.sources,
                total.same_row_sources | lineage.same_row_sources,
                _deduplicate_pools(total.pools + lineage.pools),
                _deduplicate_pools(total.aggregate_pools + lineage.aggregate_pools),
            )
        return total

    def apply_shift(self) -> Lineage:
        """Return the lineage after a lag or lead, in which no source contributes from the same row."""
        return replace(self, same_row_sources=frozenset())

    def apply_summary(self, keys: Lineage, blocks: Sequence[Block]) -> Lineage:
        """Return the lineage of a summary over the rows of `blocks`.

        The grouping `keys` are added to the new pool, but not to `sources`, since the summary does not measure
        them.
        """
        pool = PooledSources.from_blocks(self.sources | keys.sources, blocks)
        return replace(self.apply_shift(), pools=(*self.pools, *keys.pools, pool))

    def apply_aggregation(self, blocks: Sequence[Block]) -> Lineage:
        """Return the lineage after `aggregate` has reduced the rows of `blocks` to groups."""
        return replace(
            self,
            same_row_sources=self.sources,
            aggregate_pools=(*self.aggregate_pools, PooledSources.from_blocks(self.sources, blocks)),
        )

    def apply_join(self) -> Lineage:
        """Return the lineage after the column is joined to another table, where its aggregates count as pools."""
        return Lineage(
            self.sources,
            frozenset() if self.aggregate_pools else self.same_row_sources,
            self.pools + self.aggregate_pools,
        )


def _deduplicate_pools(pools: tuple[PooledSources, ...]) -> tuple[PooledSources, ...]:
    """Remove repeated pools by identity. They would otherwise double with each nested derivation."""
    return tuple({id(pool): pool for pool in pools}.values())
