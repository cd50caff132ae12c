"""One server for OpenAI, NeMo, Megatron-LM and Triton clients.

`protocols/` translates wire values, and imports no server library. `routes/` and `grpc_service`
carry them. A `Service` admits the work, its `Pump` runs it, and `running.Server` holds the ports.
"""
