"""Selections that users need not write: models, .conf files and presets."""
