"""What a tile is made of: its settings, its devices and their noise."""
