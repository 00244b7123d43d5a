"""Data types, configs and errors. Only the methods of `Notes` and `Contour` import other subpackages."""
