"""Stage 2: from options, selectors and files to the points that a build is for."""
