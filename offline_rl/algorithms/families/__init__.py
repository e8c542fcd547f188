"""What several algorithms share: their networks, their phases, and the hooks of their source of batches."""
