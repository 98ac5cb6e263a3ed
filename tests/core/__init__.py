"""Devices, memory, streaming, threads and plans: what every subject relies on."""
