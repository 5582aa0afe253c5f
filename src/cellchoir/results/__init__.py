"""The result base class, atomic output directories and serialization."""
