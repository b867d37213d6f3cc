"""Applies fastload to the DataLoaders that a script or a framework creates itself."""
