"""The columns of a CTR row, for all backends."""

import numpy as np

# What a pull returns and a gradient has. The embedding x is all columns from X on.
SHOW, CLICK, W, X = 0, 1, 2, 3
COUNTS = 2

# The state, counted from the end of x.
W_SQUARES, X_SQUARES = 0, 1
HAS_X = 2  # 0 or 1
UNSEEN = 3  # shrinks since the last push
# Two whole numbers in ±DRAW_RANGE that seed x. `find_or_insert` draws them from the row's key.
SEED, SEED_WIDTH = 4, 2
STATE_WIDTH = SEED + SEED_WIDTH

SEED_SHIFT = np.int64(24)  # the two halves make one seed: (first << SEED_SHIFT) + second
