"""Runs one data set across processes. Start one on each host, all with the same arguments but RANK:

python distributed.py MODEL INPUTS.npy OUTPUTS.npy COORDINATOR:PORT PROCESSES RANK
"""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import tfl2jax

model_path, inputs_path, outputs_path, coordinator, processes, rank = sys.argv[1:]
jax.distributed.initialize(coordinator, int(processes), int(rank))

inputs = np.load(inputs_path, mmap_mode="r")
each = -(-len(inputs) // jax.process_count())
share = tfl2jax.load(model_path).predict(inputs[jax.process_index() * each :][:each])

# Gathering needs equal shapes, so the last share is padded.
padded = np.resize(share, (each, *share.shape[1:]))
outputs = multihost_utils.process_allgather(padded, tiled=True)[: len(inputs)]
if jax.process_index() == 0:
    np.save(outputs_path, outputs)
