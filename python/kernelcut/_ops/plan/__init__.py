"""The plan of a step, by which sequences that share pages read them once."""
