"""The analog target: layers on noisy crossbar tiles, each with its own DAC range."""
