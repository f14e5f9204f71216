"""Stage 6: what a built library holds, and what it does about a kernel that it lacks."""
