"""One model across the processes of a torchrun or Slurm job."""
