"""The text layer that every entry point shares. It imports no torch.

A `Frontend` checks what was asked and makes a `Task` of it. A task holds the engine's request, and
turns the engine's updates into deltas and a result. A `Driver` runs tasks on an engine.
"""
