"""Running the engine in other processes, on this machine or on those of a torchrun or Slurm job.

A rank is always a child of a process that the user started. So a rank that is stuck in a
collective can be killed, and the user's own `torch.distributed` state is left alone.
"""
