"""Terms, settings, limits and progress, which depend on no device."""
