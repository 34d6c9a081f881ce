"""What gathers and scatters cost."""

from __future__ import annotations

import functools
import math

import numpy as np

from popxl.hardware.costs import Cost, Tiles
from popxl.model.elementwise import LAUNCH_CYCLES, STAGE_CYCLES

_INDEX_CYCLES = 46  # on every tile that may hold the index's row
_WORD_BYTES = 4  # an index, and the narrowest part of a row


@functools.lru_cache(maxsize=1024)
def lookup(tables: int, rows: int, row_bytes: int, indices: int, tiles: Tiles) -> Cost:
    """Reading or updating so many rows of each of some tables, under the plan that needs the least memory.

    A plan splits columns, rows and indices over a table's tiles. Tiles that split the rows each get every index and
    keep a candidate for it, and a second stage picks among those. Tiles that split the indices each need a copy of
    the table. So the cost grows with the root of the table's size times the number of indices.
    """
    if not tables * rows * row_bytes * indices:
        return Cost()
    own, in_turn = max(tiles.number // tables, 1), math.ceil(tables / tiles.number)
    words = math.ceil(row_bytes / _WORD_BYTES)
    by_column, by_row = np.arange(1, min(words, own) + 1), np.arange(1, min(rows, own) + 1)
    column_parts, row_parts = (1 + axis for axis in np.nonzero(by_column[:, None] <= own // by_row))
    width = _WORD_BYTES * np.ceil(words / column_parts)
    looked_up = np.ceil(indices / (own // (column_parts * row_parts)))
    part = np.ceil(rows / row_parts) * width
    copy = np.where(looked_up < indices, part, 0)
    held = copy + looked_up * (_WORD_BYTES + width)
    best = np.argmin(held + np.where(copy, rows * row_bytes / own, part))  # with the table itself
    count, found, sent = (in_turn * float(x[best]) for x in (looked_up, looked_up * width, copy))
    used = min(
        tiles.number,
        tables * int(column_parts[best] * row_parts[best]) * math.ceil(indices / looked_up[best]),
    )
    scratch = in_turn * int(held[best])
    cost = tiles.exchange(sent + _WORD_BYTES * count, scratch * used)
    cost += tiles.kernel(LAUNCH_CYCLES + _INDEX_CYCLES * count + found / 4, scratch * used)
    cost += tiles.exchange(found, scratch * used)
    if row_parts[best] > 1:
        cost += tiles.kernel(STAGE_CYCLES + found / 4, scratch * used)
    return cost + Cost(tile_scratch=scratch, scratch=scratch * used)
