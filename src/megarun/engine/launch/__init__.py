"""Running the engine in other processes, on this machine or on those of a torchrun or Slurm job.

A rank is always a child of a process that the user started. So a rank that is stuck in a
collective can be killed, and a process group of the user's own is left alone.
"""
