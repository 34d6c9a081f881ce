"""The processes of one job, joined by MPI. mpi4py is imported only when a launcher has started several."""
