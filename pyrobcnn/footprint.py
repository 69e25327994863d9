"""How many rows and draws to run at a time, so that memory grows with neither N nor T."""

import math
from typing import NamedTuple

from torch import Tensor

from pyrobcnn.devices import CPU, sized_for

ENOUGH_ROWS = 32  # to pay for drawing a set of weights
_CPU_CHUNK = 28_000_000  # bytes in the widest tensor: just under the largest block that the allocator reuses


class Footprint(NamedTuple):
    """The number of values in the widest tensors of a prediction."""

    per_row: int  # before anything random
    per_row_and_draw: int
    per_draw: int = 0  # sampled weights
    in_turns: bool = False  # whether the draws of many rows run one at a time

    def draws_at_once(self, num_draws: int, like: Tensor, *, joint: bool) -> int:
        """The size of the even groups into which to cut that many draws, for tensors `like` that.

        Many draws at once share the work before the first random layer. The grouping also decides their
        random numbers, so joint draws are grouped as on a CPU, whatever the device.
        """
        budget = sized_for(CPU if joint else like.device, _CPU_CHUNK) // like.element_size()
        least_rows = ENOUGH_ROWS if self.per_draw else 1
        most = max(1, budget // max(least_rows * self.per_row_and_draw, self.per_draw))
        num_groups = math.ceil(num_draws / most)
        return math.ceil(num_draws / num_groups)

    def rows_at_once(self, num_draws: int, like: Tensor) -> int:
        """The most rows to run beside a group of that many draws."""
        budget = sized_for(like.device, _CPU_CHUNK) // like.element_size()
        widest = max(self.per_row, self.per_row_and_draw * (1 if self.in_turns else num_draws))
        return max(1, budget // widest)
