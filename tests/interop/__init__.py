"""Arrays and streams of CuPy, torch and JAX."""
