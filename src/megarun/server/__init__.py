"""One server for OpenAI, NeMo, Megatron-LM and Triton clients.

`protocols/` translates wire values, and imports no server library. `routes/` and `grpc_service`
carry them. A `Service` admits the work, an `AsyncEngine` runs it, and `app.Server` holds the ports.
"""
