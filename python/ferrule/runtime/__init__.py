"""The compiled library: its back ends, tracing and recordings."""
