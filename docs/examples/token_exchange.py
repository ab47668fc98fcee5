"""A mixture-of-experts layer, one expert on each rank: mpirun -np 4 python token_exchange.py"""

import numpy as np
from mpi4py import MPI

import sdmacoll

comm = sdmacoll.Comm(MPI.COMM_WORLD)

WIDTH = 32
shared = np.random.default_rng(0)
router = shared.standard_normal((WIDTH, comm.size), np.float32)
experts = shared.standard_normal((comm.size, WIDTH, WIDTH), np.float32)  # all, only for the check
tokens = np.random.default_rng(comm.rank + 1).standard_normal((200 * comm.rank, WIDTH), np.float32)

# Sort the tokens by expert, and tell each expert how many to expect. Rank 0 has none.
choice = (tokens @ router).argmax(axis=1)
order = choice.argsort()
sent = np.bincount(choice, minlength=comm.size)
received = np.empty_like(sent)
comm.Alltoall(sent, received)

# There, through this rank's expert, and back again. Counts are in elements.
arrived = np.empty((received.sum(), WIDTH), np.float32)
comm.Alltoallv([tokens[order], sent * WIDTH], [arrived, received * WIDTH])
answers = np.tanh(arrived @ experts[comm.rank])
returned = np.empty_like(tokens)
comm.Alltoallv([answers, received * WIDTH], [returned, sent * WIDTH])
output = np.empty_like(tokens)
output[order] = returned

assert np.allclose(output, np.tanh(np.einsum("ti,tij->tj", tokens, experts[choice])), atol=1e-4)
if comm.rank == 0:
    print(f"expert 0 served {received.tolist()} tokens; calls by path: {comm.stats()}")
