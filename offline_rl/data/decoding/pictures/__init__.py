"""Pictures: as image files, as videos, as our own cells, and as a robot's observations."""
