"""Stage 4: from a plan to the C++ of its units and its dispatch tables."""
