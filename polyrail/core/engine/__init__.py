"""The engine loop, how it is started, and data parallelism over several of them."""
