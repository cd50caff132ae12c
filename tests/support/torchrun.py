"""torchrun, with its store on loopback instead of on every interface. Run as a script."""

from torch.distributed import run

from megarun.engine.launch.rendezvous import serve_store_on

if __name__ == "__main__":
    args = run.parse_args(None)
    store = serve_store_on(args.master_addr, args.master_port) if args.node_rank == 0 else None
    run.run(args)
