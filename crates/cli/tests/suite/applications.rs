//! UCX, and Open MPI over it.
