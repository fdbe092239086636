"""OTLP and file decoding, dialects and the trajectory model."""
