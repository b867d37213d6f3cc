"""Storage: the public datasets, their file formats, and the local and remote sources of their bytes."""
