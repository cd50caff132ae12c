"""Wire values to prompts and `Options`, and `Result`s back to wire values.

The server's routes and `megarun.compat` share these modules, so they import no server library.
"""
