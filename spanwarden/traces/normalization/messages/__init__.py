"""Chat messages of any provider or framework."""
