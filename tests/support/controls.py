"""Commands for an engine. They are functions of a module, so that a rank can unpickle them."""


def where_am_i(runner):
    return runner.decoder.mesh.rank


def fail_on_the_last_rank(runner):
    if runner.decoder.mesh.rank == runner.decoder.mesh.layout.replica_size - 1:
        raise ValueError("planted")
