"""Run with `weftline run -n 4 -- python all_reduce.py`."""

import numpy as np

import weftline

with weftline.connect() as communicator:
    x = np.full(4, communicator.rank + 1.0)
    communicator.all_reduce(x)
    print(f"rank {communicator.rank} of {communicator.size}: {x}")
