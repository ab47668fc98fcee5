"""Small problems for public libraries that use mpi4py. Rank 0 prints each one's answer."""

import contextlib
import io
import sys

import numpy as np
from mpi4py import MPI

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def pylops_mpi():
    import pylops
    import pylops_mpi as library

    rng = np.random.default_rng(RANK)
    blocks = library.MPIBlockDiag([pylops.MatrixMult(rng.normal(size=(40, 30)))])
    model = library.DistributedArray(30 * SIZE)
    model[:] = rng.normal(size=30)
    solved = library.cgls(blocks, blocks @ model, x0=model * 0.0, niter=40, tol=0)[0]
    stack = library.MPIVStack([pylops.MatrixMult(rng.normal(size=(20, 10)))])
    shared = library.DistributedArray(10, partition=library.Partition.BROADCAST)
    shared[:] = np.arange(10.0)
    return solved.asarray(), (stack.H @ (stack @ shared)).asarray(), solved.norm()


def ultranest():
    from ultranest import ReactiveNestedSampler

    def likelihood(points):
        return -0.5 * (((points - 0.5) / 0.1) ** 2).sum(axis=1)

    np.random.seed(RANK)
    sampler = ReactiveNestedSampler(["a", "b"], likelihood, vectorized=True)
    result = sampler.run(min_num_live_points=100, show_status=False, viz_callback=None)
    return result["logz"], result["ncall"]


def openmdao():
    import openmdao.api as om

    problem = om.Problem(reports=False)
    group = problem.model.add_subsystem("both", om.ParallelGroup(), promotes=["*"])
    group.add_subsystem("first", om.ExecComp("a = (x - 3)**2 + 0.1 * b"), promotes=["*"])
    group.add_subsystem("second", om.ExecComp("b = (x + 4)**2 - 0.2 * a"), promotes=["*"])
    group.nonlinear_solver = om.NonlinearBlockJac(maxiter=50, iprint=-1)
    group.linear_solver = om.LinearBlockJac(maxiter=50, iprint=-1)
    problem.model.add_subsystem("sum", om.ExecComp("f = a + b"), promotes=["*"])
    problem.model.add_design_var("x", lower=-50, upper=50)
    problem.model.add_objective("f")
    problem.driver = om.ScipyOptimizeDriver(optimizer="SLSQP", disp=False)
    problem.setup()
    problem.run_driver()
    return [problem.get_val(name, get_remote=True) for name in "xf"]


def mpi4py_fft():
    from mpi4py_fft import PFFT, newDistArray

    transform = PFFT(MPI.COMM_WORLD, (24, 20, 18), backend="numpy")
    field = newDistArray(transform, False)
    field[:] = np.random.default_rng(RANK).random(field.shape)
    for _ in range(20):
        field[:] = transform.backward(0.9 * (spectrum := transform.forward(field)))
    return MPI.COMM_WORLD.allgather((np.abs(spectrum).sum(), np.asarray(field).sum()))


def h5py():
    import h5py as library

    with library.File("ranks.h5", "w", driver="mpio", comm=MPI.COMM_WORLD) as file:
        file.create_dataset("ranks", (SIZE,), "i")[RANK] = MPI.COMM_WORLD.allreduce(RANK) + RANK
    with library.File("ranks.h5", driver="mpio", comm=MPI.COMM_WORLD.Dup()) as file:
        return file["ranks"][:]


def petsc():
    from petsc4py import PETSc

    vector = PETSc.Vec().createMPI((3, None), comm=MPI.COMM_WORLD)
    vector.set(MPI.COMM_WORLD.allreduce(RANK + 1))
    return vector.norm(), vector.comm.tompi4py().allreduce(1)


with contextlib.redirect_stdout(io.StringIO()):
    answer = globals()[sys.argv[1]]()
if RANK == 0:
    with np.printoptions(precision=11):
        print(answer, flush=True)
