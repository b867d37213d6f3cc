"""Process-level utilities: resource limits, monkeypatching, RNG state, fallbacks and compatibility shims."""
